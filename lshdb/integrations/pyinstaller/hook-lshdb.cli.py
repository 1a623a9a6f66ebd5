"""Adds the commands, which are imported by name, to a frozen program that uses the command line."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("lshdb.cli")
