"""The command group, and the one place where errors become messages and exit codes."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from lshdb import __version__
from lshdb.cli.exit_codes import ExitCode, get_exit_code
from lshdb.cli.terminal import print_notice
from lshdb.errors import Error

# In the order of --help. The command NAME is the function NAME of the module `commands.NAME`,
# which is imported only when it is needed.
COMMANDS = (
    "dedupe",
    "join",
    "decontaminate",
    "add",
    "query",
    "pairs",
    "report",
    "info",
    "buckets",
    "get",
    "items",
    "count",
    "update",
    "delete",
    "export",
    "check",
    "repair",
    "backup",
    "compact",
    "audit",
    "tune",
    "reindex",
    "curve",
    "merge",
    "compile",
)

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"lshdb.cli.commands.{name}"), name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # Otherwise the flush at exit would fail again and print a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(ExitCode.BROKEN_PIPE)
        except KeyboardInterrupt as interrupt:
            _exit_with_error(interrupt, "interrupted", ExitCode.INTERRUPTED)
        except Error as error:
            _exit_with_error(error, str(error), get_exit_code(error))
        except OSError as error:
            cause = error.strerror or str(error)
            _exit_with_error(
                error,
                f"{error.filename}: {cause}" if error.filename else cause,
                get_exit_code(error),
            )
        except MemoryError as error:
            _exit_with_error(error, "out of memory", get_exit_code(error))


def _exit_with_error(error: BaseException, message: str, code: ExitCode) -> NoReturn:
    print_notice(f"Error: {message}")
    for note in getattr(error, "__notes__", ()):
        print_notice(note)
    raise click.exceptions.Exit(code)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Find near-duplicates and nearest neighbours among texts, sets, vectors and bit codes.

    \b
      lshdb dedupe posts.jsonl -o unique.jsonl     remove near-duplicates
      lshdb add posts.lsh posts.jsonl              store records in a database
      lshdb query posts.lsh "some text"            and search it

    Exit codes: 0 done, 1 a fault or a missing id was found, 2 wrong options or input, 3 damaged
    or unwritable storage, 4 another writer holds the database.
    """


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_notice(record.getMessage())


@contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """Exit with 130 if SIGINT arrives in the block, whichever exception the block ends with.

    click converts a KeyboardInterrupt during option parsing to exit code 1, an extension module
    converts one during its import to ImportError, and a closed pipe can replace one as it unwinds.
    """
    interrupted = False

    def handle_sigint(*_: object) -> NoReturn:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # Ignored in a background job.
        signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    finally:
        if interrupted:
            sys.exit(ExitCode.INTERRUPTED)


def main() -> None:
    """Run the command line, after changing process-wide settings that a library must not."""
    logger = logging.getLogger("lshdb")
    logger.setLevel(logging.INFO)
    logger.addHandler(_NoticeHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding rolls back the transaction and removes temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.TERMINATED))
    # Imports and parsed records make many objects and few cycles, so collecting is mostly wasted.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with _exit_on_interrupt():
            cli(prog_name="lshdb")
    finally:
        gc.freeze()  # Skips the final collection at exit.
