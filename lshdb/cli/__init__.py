"""The `lshdb` command: a client of the public API, with one module for each command."""

from lshdb.cli.main import main

__all__ = ["main"]
