"""The command `lshdb dedupe`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

import lshdb
from lshdb.cli.dedupe_job.cluster import ClusterDedupeJob, check_cluster_options, scheduler_option
from lshdb.cli.dedupe_job.keep_policy import KeepPolicy, parse_keep_policy
from lshdb.cli.dedupe_job.local import LocalDedupeJob
from lshdb.cli.dedupe_job.references import ReferenceIndex
from lshdb.cli.dedupe_job.run_tags import RunTags
from lshdb.cli.dedupe_job.scoring import (
    IndexScoring,
    Scoring,
    TfidfScoring,
    number_conflicts_option,
    scoring_option,
)
from lshdb.cli.dedupe_job.summary import print_groups, print_summary
from lshdb.cli.index_hints import apply_index_hints, store_index_hints
from lshdb.cli.index_options import (
    Destination,
    add_spec_options,
    infer_index_options,
    require_matching_spec,
)
from lshdb.cli.input_files import INPUT_PATH, add_input_options, format_input_name
from lshdb.cli.options import index_option, json_option, open_index, timeout_option
from lshdb.cli.output_files import (
    DATASET_OUTPUT_PATH,
    OUTPUT_PATH,
    STANDARD_OUTPUT,
    DatasetOutput,
    check_outputs,
    plan_dataset_output,
    report_option,
    stage_outputs,
)
from lshdb.cli.terminal import print_json, print_notice
from lshdb.common.spec import VECTOR_KINDS
from lshdb.formats.base import ReadOptions
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.table_writer import write_table

type DedupeJob = LocalDedupeJob | ClusterDedupeJob

_DATABASE_PATH = click.Path(path_type=Path)
_MAX_TITLE_INPUTS = 3

# The spec options that define the score, and those that a run may override.
_SCORE_OPTIONS = ("kind", "shingle", "tokeniser", "dim", "dtype", "bits")
_SEARCH_OPTIONS = ("threshold", "recall")


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=INPUT_PATH)
@click.option(
    "-o",
    "--output",
    "output_name",
    type=DATASET_OUTPUT_PATH,
    help="Where to write the kept records: one file, - for standard output, or a new DIRECTORY/ "
    "that mirrors the input files.",
)
@click.option(
    "--removed",
    type=OUTPUT_PATH,
    metavar="FILE",
    help="List each dropped id with the kept id and the score: as CSV, TSV, Parquet or Arrow by "
    "the file's suffix, else as JSON Lines.",
)
@click.option(
    "--mark",
    "mark_field",
    metavar="FIELD",
    help="Write every record to -o, with a new field that has the id of the record it duplicates.",
)
@report_option
@click.option(
    "--keep",
    "keep_policy",
    default="first",
    show_default=True,
    metavar="POLICY",
    callback=parse_keep_policy,
    help="Which duplicate to keep: first, longest, max:FIELD or min:FIELD (a number or a date).",
)
@click.option(
    "--db",
    "database",
    type=_DATABASE_PATH,
    metavar="DB",
    help="Also drop what this database has, and store the kept records in it for later runs.",
)
@click.option(
    "--against",
    type=_DATABASE_PATH,
    metavar="DB",
    help="Also drop what this database has. Only reads it.",
)
@scoring_option
@number_conflicts_option
@scheduler_option
@index_option
@add_spec_options("threshold", "recall", "shingle", "tokeniser", "kind", "dtype")
@add_input_options
@timeout_option
@json_option
def dedupe(**arguments: Any) -> None:
    """Copy files without their near-duplicates.

    FILE is anything that `lshdb add` reads. Kept records are written unchanged, in order, in the
    input's format. A record is dropped only for a kept one within the threshold, by exact score.
    Without -o or --removed, the largest groups of duplicates are printed.
    """
    command = _DedupeCommand(**arguments)
    command.check_options()
    with ExitStack() as stack:
        reader, scoring, job = command.run_job(stack)
    kept_count, record_count = job.keep_mask.count(1), len(job.keep_mask)
    counts = {"records": record_count, "kept": kept_count, "removed": record_count - kept_count}
    counts["known"] = job.known_count
    if command.as_json:
        print_json(counts | {"kind": reader.kind, "threshold": scoring.threshold})
        return
    print_summary(
        counts, reader, scoring.threshold, bool(command.output and not command.mark_field)
    )
    if kept_count < record_count and not any(command.outputs.values()):
        print_notice(
            "Next: --report FILE.html shows how they differ, --removed FILE.csv lists them,"
        )
        print_notice("and -o OUT writes a copy without them.")


@dataclass
class _DedupeCommand:
    """The arguments of one invocation."""

    files: tuple[str, ...]
    output_name: str | None
    removed: Path | None
    mark_field: str | None
    report: Path | None
    keep_policy: KeepPolicy
    database: Path | None
    against: Path | None
    scoring_name: str | None
    allow_number_conflicts: bool
    scheduler: str | None
    index_name: str | None
    spec_options: dict[str, Any]
    read_options: ReadOptions
    as_json: bool

    @property
    def output(self) -> Path | None:
        return Path(self.output_name) if self.output_name else None

    @property
    def outputs(self) -> dict[str, Path | None]:
        return {"--output": self.output, "--removed": self.removed, "--report": self.report}

    def check_options(self) -> None:
        if self.database and self.against and self.database.resolve() == self.against.resolve():
            raise click.UsageError("--against only reads and --db also writes; give only one")
        if self.mark_field is not None and not (self.mark_field and self.output):
            raise click.UsageError("--mark needs a field name, and -o for the marked records")
        if self.scheduler is not None:
            local_options = {
                "--report": self.report,
                "--db": self.database,
                "--against": self.against,
            }
            check_cluster_options(self.output, local_options)
        if self.scoring_name == "tfidf":
            self.spec_options.setdefault("kind", "text")
            conflicts: dict[str, Any]
            conflicts = {"db": self.database, "against": self.against, "scheduler": self.scheduler}
            conflicts |= self.spec_options | {"threshold": None}
            if conflicts["kind"] == "text":
                del conflicts["kind"]
            if name := next((name for name, value in conflicts.items() if value is not None), None):
                raise click.UsageError(f"--{name} does not apply to --scoring tfidf")
        elif self.allow_number_conflicts:
            raise click.UsageError("--allow-number-conflicts needs --scoring tfidf")
        if self.database and not (self.output or self.removed):
            # A preview would otherwise store every record, and the real run would keep none.
            raise click.UsageError(
                "--db stores the kept records as seen, so give -o or --removed to get them; to "
                "preview without storing anything, use --against"
            )

    def run_job(self, stack: ExitStack) -> tuple[DatasetReader, Scoring, DedupeJob]:
        references: list[ReferenceIndex] = []
        destination = Destination(stack, self.database, self.index_name) if self.database else None
        if destination and destination.existing_index is not None:
            destination.resolve_kind(self.spec_options)
            self._inherit_options(destination.existing_index)
        if self.against:
            db, index = stack.enter_context(open_index(self.against, self.index_name))
            stack.enter_context(db.snapshot())
            score_options = {
                name: self.spec_options[name]
                for name in _SCORE_OPTIONS
                if name in self.spec_options
            }
            require_matching_spec(index, self.against, score_options)
            self._inherit_options(index)
            references.append(ReferenceIndex(index))

        reader, output = self._open_files(stack)
        index_options = infer_index_options(reader, self.spec_options)
        if self.keep_policy.name == "longest" and reader.kind in (*VECTOR_KINDS, "hamming"):
            raise click.UsageError(f"--keep longest needs texts or sets, not {reader.kind} values")
        scoring: Scoring
        if self.scoring_name == "tfidf":
            scoring = TfidfScoring(self.spec_options.get("threshold"), self.allow_number_conflicts)
        else:  # An empty pipe has no options, and any kind will do.
            scoring = IndexScoring(stack, index_options or {"kind": "text"})

        job: DedupeJob
        if self.scheduler is not None:
            job = ClusterDedupeJob(stack, reader, self.scheduler)
            job.find_duplicates(scoring, self.keep_policy)
        elif destination and index_options:
            # The transaction commits last, after the outputs are on disk.
            destination.begin_transaction(index_options, writes_only=False)
            target = ReferenceIndex(
                destination.ensure_index(reader, index_options), self._make_tags(reader)
            )
            job = self._run_locally(stack, reader, scoring, [*references, target])
            job.store_kept_records(target)
            store_index_hints(target.index, reader)
            if target.is_rerun:
                print_notice(f"This run replaces one in {self.database} with the same output.")
        else:
            job = self._run_locally(stack, reader, scoring, references)
        self._write_results(job, reader, scoring, output)
        return reader, scoring, job

    def _inherit_options(self, index: lshdb.Index) -> None:
        """Use the spec and the input fields of `index` for the options that are not given."""
        stored = index.spec.options()
        names = stored.keys() & {*_SCORE_OPTIONS, *_SEARCH_OPTIONS}
        self.spec_options = {name: stored[name] for name in names} | self.spec_options
        if not self.read_options.hints.text_fields:
            self.read_options = apply_index_hints(self.read_options, index)

    def _open_files(self, stack: ExitStack) -> tuple[DatasetReader, DatasetOutput | None]:
        databases = [path for path in (self.database, self.against) if path]
        read_options = (
            self.read_options
            if self.database or self.report
            else replace(self.read_options, with_meta=False)
        )
        kind, is_local = self.spec_options.get("kind"), self.scheduler is None
        reader = stack.enter_context(
            DatasetReader(self.files, read_options, kind, rereadable=is_local, ignored=databases)
        )
        reader.require_records()
        output = None
        if self.output_name:
            output = plan_dataset_output(self.output_name, reader, self.mark_field)
        sources: list[str | Path] = [*self.files, *databases]
        is_directory = bool(output and output.is_directory)
        check_outputs(self.outputs, sources, is_directory=is_directory, as_json=self.as_json)
        return reader, output

    def _make_tags(self, reader: DatasetReader) -> RunTags:
        result = self.output or self.removed
        is_stream = result == STANDARD_OUTPUT or (result and result.is_fifo())
        paths = [path for format_reader in reader.readers for path in format_reader.list_files()]
        return RunTags(paths, None if is_stream else result)

    def _run_locally(
        self,
        stack: ExitStack,
        reader: DatasetReader,
        scoring: Scoring,
        references: Sequence[ReferenceIndex],
    ) -> LocalDedupeJob:
        job = LocalDedupeJob(stack, reader, references, bool(self.removed or self.mark_field))
        job.find_duplicates(scoring, self.keep_policy)
        return job

    def _write_results(
        self,
        job: DedupeJob,
        reader: DatasetReader,
        scoring: Scoring,
        output: DatasetOutput | None,
    ) -> None:
        with stage_outputs() as stage_output:
            if output:
                job.write_output(output._replace(path=stage_output(output.path)), self.mark_field)
            if self.removed:
                column_names = "dropped", "kept", "score"
                write_table(stage_output(self.removed), column_names, job.iter_removed_ids())
            if self.report and isinstance(job, LocalDedupeJob):
                stage_output(self.report).write_bytes(self._render_report(job, scoring))
        if output or self.removed or self.as_json or self.report == STANDARD_OUTPUT:
            return
        if isinstance(job, LocalDedupeJob):
            with_values = not reader.has_documents  # A document is identified by its path.
            print_groups(list(job.iter_removals()), scoring.spec, job.fetch_items, with_values)
        else:
            print_groups(list(job.iter_removed_ids()), scoring.spec, lambda _: {}, False)

    def _render_report(self, job: LocalDedupeJob, scoring: Scoring) -> bytes:
        from lshdb.report.page import ReportData, render_report

        names = list(map(format_input_name, self.files))
        title = ", ".join(names[:_MAX_TITLE_INPUTS]) + ", ..." * (len(names) > _MAX_TITLE_INPUTS)
        removals, record_count = list(job.iter_removals()), len(job.keep_mask)
        return render_report(
            ReportData(
                title, scoring.index, record_count, scoring.threshold, removals, job.fetch_items
            )
        )
