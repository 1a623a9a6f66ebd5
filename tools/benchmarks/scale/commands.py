"""Running `lshdb` inside this process, so that its heap and its network traffic can be measured."""

from pathlib import Path

from click.testing import CliRunner

from lshdb.cli.main import cli


def run_command(*arguments: str | Path) -> str:
    """Return what the command printed; raise if it fails."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(f"lshdb {arguments[0]} exited with {result.exit_code}:\n{result.output}")
    return result.stdout
