"""The commands, each timed as a whole process."""

import string
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from tools.benchmarks.harness import reset_path, run_python, time_call
from tools.benchmarks.matrix.calls import Call, IndexFixture, has_metadata, has_texts
from tools.benchmarks.matrix.scenarios import Scenario


def export_items(fixture: IndexFixture, name: str) -> Path:
    path = fixture.directory / name
    if not path.exists():
        run_python("-m", "lshdb", "export", fixture.path, "-o", path)
    return path


def write_queries(fixture: IndexFixture) -> Path:
    path = fixture.directory / "queries.jsonl"
    records = [{"text": text} for text in fixture.data.queries]
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path


def make_output_path(fixture: IndexFixture) -> Path:
    (directory := reset_path(fixture.directory, "outputs")).mkdir()
    return directory / "output"


# The fields of a command's template. Each function creates the file that it names.
_FIELDS: Mapping[str, Callable[[IndexFixture], object]] = {
    "database": lambda fixture: fixture.path,
    "id": lambda fixture: fixture.data.stored_ids[0],
    "threshold": lambda fixture: fixture.scenario.duplicate_threshold or 0.8,
    "jsonl": lambda fixture: export_items(fixture, "items.jsonl"),
    "parquet": lambda fixture: export_items(fixture, "items.parquet"),
    "queries": write_queries,
    "output": make_output_path,
}


def make_command_call(
    template: str,
    growth_exponent: float,
    applies_to: Callable[[Scenario], bool] = lambda scenario: True,
) -> Call:
    """`template` is the command's arguments, separated by spaces."""
    names = {name for _, name, _, _ in string.Formatter().parse(template) if name}

    def build_arguments(fixture: IndexFixture) -> list[str]:
        fields = {name: _FIELDS[name](fixture) for name in names}
        return [argument.format_map(fields) for argument in template.split()]

    def time_command(fixture: IndexFixture) -> float:
        arguments = build_arguments(fixture)
        return time_call(lambda: run_python("-m", "lshdb", *arguments))[0]

    return Call(
        time_command,
        growth_exponent,
        applies_to=applies_to,
        timeout_factor=3,
        prepare=build_arguments,
    )


# The other commands add only start-up to a call of the same name.
READ_COMMANDS = {
    "lshdb-info": make_command_call("info {database}", 0),
    "lshdb-get": make_command_call("get {database} {id}", 0),
    "lshdb-query": make_command_call("query {database} --like {id}", 0),
    "lshdb-count": make_command_call('count {database} --where {{"user":7}}', 1, has_metadata),
    "lshdb-items": make_command_call('items {database} --where {{"user":7}}', 1, has_metadata),
    "lshdb-export": make_command_call("export {database} -o {output}", 1),
    "lshdb-export-parquet": make_command_call("export {database} -o {output}.parquet", 1),
    "lshdb-add": make_command_call("add {output} {jsonl}", 1),
    "lshdb-add-parquet": make_command_call("add {output} {parquet}", 1),
    "lshdb-dedupe": make_command_call("dedupe {jsonl} -o {output} --threshold {threshold}", 1),
    "lshdb-report": make_command_call("report {database} -o {output} --threshold {threshold}", 1),
}
WRITE_COMMANDS = {
    "lshdb-update": make_command_call(
        'update {database} --where {{"user":998}} --set {{"seen":4}}', 1, has_metadata
    ),
    "lshdb-delete": make_command_call('delete {database} --where {{"user":999}}', 1, has_metadata),
}
MATCHING_COMMANDS = {
    name: make_command_call(template, 1, has_texts)
    for name, template in {
        "lshdb-join-1000": "join {queries} {jsonl} -o {output}.jsonl",
        "lshdb-dedupe-tfidf": "dedupe {jsonl} --scoring tfidf -o {output}",
        "lshdb-decontaminate": "decontaminate {jsonl} --benchmark {queries} -o {output}",
    }.items()
}
