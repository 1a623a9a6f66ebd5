"""Deduplicating on a Dask cluster, for `lshdb dedupe --scheduler`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import click

from lshdb.cli.dedupe_job.keep_policy import KeepPolicy
from lshdb.cli.dedupe_job.scoring import Scoring
from lshdb.cli.output_files import STANDARD_OUTPUT, DatasetOutput
from lshdb.cli.terminal import print_notice, show_status
from lshdb.formats.atomic_output import is_special_file
from lshdb.formats.base import Id
from lshdb.formats.dataset import DatasetReader, Marks

scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask cluster at this address. Its workers need the inputs and the directory "
    "of -o at the same paths.",
)


def check_cluster_options(output: Path | None, local_options: Mapping[str, object]) -> None:
    for option, value in local_options.items():
        if value:
            raise click.UsageError(f"{option} needs one machine, so it cannot go with --scheduler")
    if output and (output == STANDARD_OUTPUT or is_special_file(output)):
        raise click.UsageError("with --scheduler a worker writes -o, so give it a file's name")


class ClusterDedupeJob:
    """The counterpart of `LocalDedupeJob`, without reference indexes or access to values."""

    known_count = 0

    def __init__(self, stack: ExitStack, reader: DatasetReader, address: str) -> None:
        self._stack, self._reader, self._address = stack, reader, address

    def find_duplicates(self, scoring: Scoring, policy: KeepPolicy) -> None:
        from lshdb.dask.file_job import FileJob, connect_client

        client = self._stack.enter_context(connect_client(self._address))
        with show_status("working on the cluster"):
            keep = policy.make_field_order(self._reader) or policy.name
            self._job = FileJob(client, self._reader, scoring.spec, keep)
        self.keep_mask = self._job.keep_mask
        for notice in self._reader.discovery_notices:
            print_notice(notice)

    def iter_removed_ids(self) -> Iterator[tuple[Id, Id, float]]:
        return self._job.iter_duplicates()

    def write_output(self, output: DatasetOutput, mark_field: str | None) -> None:
        marks = None
        if mark_field:
            original_ids = [kept_id for _, kept_id, _ in self.iter_removed_ids()]
            marks = Marks.create(mark_field, original_ids, self._reader.peek_first_batch())
        self._job.write_output(output.path, output.is_directory, marks)
