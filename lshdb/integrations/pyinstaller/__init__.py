"""PyInstaller hooks. PyInstaller finds them through the entry point `pyinstaller40`."""


def get_hook_directories() -> list[str]:
    return list(__path__)
