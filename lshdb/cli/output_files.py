"""The files that commands write: never over an input, and always atomically."""

import codecs
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click

from lshdb.cli.terminal import print_notice, show_status
from lshdb.formats.atomic_output import publish_atomically
from lshdb.formats.compression import get_codec_from_name
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.detection import get_format_from_name
from lshdb.formats.escaping import escape_control_characters

OUTPUT_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)
# A string, because `Path` would drop a trailing slash.
DATASET_OUTPUT_PATH = click.Path(allow_dash=True, readable=False)
STANDARD_OUTPUT = Path("-")

_EQUIVALENT_FORMATS = {"tsv": "csv", "json": "jsonl"}

report_option = click.option(
    "--report", type=OUTPUT_PATH, metavar="FILE", help="Write an HTML report."
)


class DatasetOutput(NamedTuple):
    path: Path
    is_directory: bool


def plan_dataset_output(
    name: str, reader: DatasetReader, mark_field: str | None = None
) -> DatasetOutput:
    """Decide whether `name` is one file or a mirror of the inputs, and check that it can be."""
    path, named_format = Path(name), get_format_from_name(name)
    is_file_name = bool(
        named_format
        or get_codec_from_name(name)
        or path.suffix.lower() == ".txt"
        or path == STANDARD_OUTPUT
        or (path.exists() and not path.is_dir())
    )
    is_directory = (
        name.endswith(("/", os.sep))
        or reader.has_documents
        or (reader.has_directories and not is_file_name)
    )
    reader.check_output(is_directory, mark_field)
    format = reader.readers[0].format
    formats = {_EQUIVALENT_FORMATS.get(one, one) for one in (format, named_format or format)}
    if len(formats) > 1 and not is_directory:
        print_notice(f"{name} is written in the input's format, {format}, not as {named_format}.")
    return DatasetOutput(path, is_directory)


def check_outputs(
    outputs: Mapping[str, Path | None],
    sources: Sequence[str | Path],
    *,
    is_directory: bool = False,
    as_json: bool = False,
) -> None:
    """Reject, before any work, outputs that cannot be written or would overwrite a source.

    `outputs` maps each option to its path. With `is_directory`, that of --output is a directory.
    """
    if as_json and STANDARD_OUTPUT in outputs.values():
        raise click.UsageError("--json prints to standard output, so nothing else can go there")
    directory = outputs["--output"] if is_directory else None
    option_by_path: dict[Path, str] = {}
    for option, path in outputs.items():
        if path is None:
            continue
        first_option = option_by_path.setdefault(path.resolve(), option)
        cause = _find_source_conflict(path, sources)
        cause = cause or _find_write_error(path, is_directory and option == "--output")
        if first_option != option and not path.is_char_device():
            cause = f"is also given to {first_option}"
        if directory and directory.resolve() in path.resolve().parents:
            cause = f"is inside {directory}, which is created atomically"
        if cause:
            message = escape_control_characters(f"{path} {cause}; choose another path")
            raise click.BadParameter(message, param_hint=option)


@contextmanager
def stage_outputs() -> Iterator[Callable[[Path], Path]]:
    """Yield a function from a target to its temporary path. If the block fails, none is written."""
    with ExitStack() as stack, show_status("writing"):
        yield lambda target: stack.enter_context(_stage_output(target))


@contextmanager
def _stage_output(target: Path) -> Iterator[Path]:
    """Yield an unused path, whose content goes to `target` ("-" is standard output) on success."""
    if target != STANDARD_OUTPUT:
        with publish_atomically(target) as temporary_path:
            yield temporary_path
        return
    with tempfile.TemporaryDirectory(prefix="lshdb-") as directory:
        yield (temporary_path := Path(directory, "output"))
        sys.stdout.flush()
        with temporary_path.open("rb") as file:
            if sys.stdout.isatty():
                for line in codecs.iterdecode(file, "utf-8", "backslashreplace"):
                    sys.stdout.write(escape_control_characters(line, keep_lines=True))
            else:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()


def _find_source_conflict(path: Path, sources: Sequence[str | Path]) -> str | None:
    if path == STANDARD_OUTPUT or path.is_char_device():
        return None
    real_path = path.resolve()
    for source in sources:
        if source == "-":
            with suppress(OSError):
                if os.path.samestat(real_path.stat(), os.fstat(sys.stdin.fileno())):
                    return "is the file on standard input, which is never overwritten"
        elif real_path == Path(source).resolve() or _is_same_file(real_path, source):
            return "is also an input, which is never overwritten"
        elif Path(source).resolve() in real_path.parents:
            return f"is inside {source}, which is being read"
    return None


def _find_write_error(path: Path, is_directory: bool) -> str | None:
    if path == STANDARD_OUTPUT:
        return "cannot take a directory of files" if is_directory else None
    if not path.resolve().parent.is_dir():
        return "is in a directory that does not exist"
    if is_directory and path.exists() and (not path.is_dir() or any(path.iterdir())):
        return "exists, and the output must be a new directory"
    if not is_directory and path.is_dir():
        return "is a directory"
    return None


def _is_same_file(first: Path, second: str | Path) -> bool:
    return first.exists() and os.path.exists(second) and first.samefile(second)
