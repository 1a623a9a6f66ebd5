"""lshdb against its peers: bulk loads, file size and queries."""

from dataclasses import dataclass, field, replace

from tools.benchmarks.harness import (
    Corpus,
    format_bytes,
    format_rate,
    format_seconds,
    measure_disk_bytes,
    print_table,
)
from tools.benchmarks.jaccard.engines import PEERS, Engine, Lshdb, Rensa
from tools.benchmarks.jaccard.shingling import SHINGLERS, get_peer_unit
from tools.benchmarks.jaccard.trial import Accuracy, Trial, warm_up


@dataclass
class Measurements:
    """Seconds or bytes by library; a measure that was not asked for stays empty."""

    insert: dict[str, float] = field(default_factory=dict)
    size: dict[str, float] = field(default_factory=dict)
    query: dict[str, float] = field(default_factory=dict)
    batch: dict[str, float] = field(default_factory=dict)


def describe_engine(engine: Engine, corpus: Corpus) -> str:
    """Return a library's name, with any way in which its workload differs."""
    remarks = ["by character"] * (engine.unit == "characters")
    if len(engine.corpus.ids) < len(corpus.ids):
        remarks.append(f"first {len(engine.corpus.ids):,} records")
    return f"{engine.name} ({', '.join(remarks)})" if remarks else engine.name


def compare_engines(trial: Trial) -> None:
    """Build each library's index, query it, and free it before the next is built."""
    measurements = Measurements()
    builds: list[list[str]] = []
    queries: dict[str, list[list[str]]] = {"query": [], "batch": []}
    engine_types: list[type[Engine]] = [Lshdb, *(PEERS[name] for name in trial.args.peers)]
    for engine_type in engine_types:
        warm_up(engine_type, trial.corpus, trial.args)
        engine = engine_type(trial.corpus, trial.args.scratch)
        name = describe_engine(engine, trial.corpus)
        if "insert" in trial.args.measures:
            measurements.insert[engine.name] = trial.time_build(engine)
            measurements.size[engine.name] = size = measure_disk_bytes(engine.path)
            stored = format_bytes(size) if size else "in memory"
            builds.append([name, format_seconds(measurements.insert[engine.name]), stored])
        else:
            engine.reset()
            engine.build()
        for measure, times in (("query", measurements.query), ("batch", measurements.batch)):
            batch = measure == "batch"
            if measure in trial.args.measures and (engine.has_batch_query or not batch):
                times[engine.name], accuracy = trial.time_queries(engine, batch)
                speed = format_rate(1 / times[engine.name])
                cells = [name, format_seconds(times[engine.name]), speed, *accuracy.format_cells()]
                queries[measure].append(cells)
                if engine_type is Lshdb:
                    check_accuracy_targets(trial, "query_many" if batch else "one query", accuracy)
        engine.close()
    if builds:
        builds.insert(1, measure_string_ids(trial))
    print_table(["bulk insert", "time", "on disk"], builds)
    print_table(["one query", "time", "rate", "recall", "wrong hits"], queries["query"])
    print_table(["batch of queries", "each", "rate", "recall", "wrong hits"], queries["batch"])
    check_speed_targets(trial, measurements)


def measure_string_ids(trial: Trial) -> list[str]:
    engine = Lshdb(trial.corpus, trial.args.scratch, string_ids=True)
    seconds, size = trial.time_build(engine), measure_disk_bytes(engine.path)
    engine.close()
    return ["lshdb (string ids)", format_seconds(seconds), format_bytes(size)]


def check_accuracy_targets(trial: Trial, measure: str, accuracy: Accuracy) -> None:
    trial.targets.record_result(
        trial.format_label(f"{measure}, recall and wrong hits"),
        f"{accuracy.recall:.4f} and {accuracy.wrong:,}",
        "≥ 0.99 and 0",
        accuracy.recall >= 0.99 and not accuracy.wrong,
    )


def check_speed_targets(trial: Trial, measurements: Measurements) -> None:
    def check_speed_up(measure: str, times: dict[str, float], peer: str, target: float) -> None:
        if peer in times:
            label = trial.format_label(f"{measure}, speed against {peer}")
            trial.targets.check_at_least(label, times[peer] / times["lshdb"], target)

    def check_multiple(measure: str, amounts: dict[str, float], peer: str, target: float) -> None:
        if peer in amounts:
            label = trial.format_label(f"{measure} as a multiple of {peer}'s")
            trial.targets.check_at_most(label, amounts["lshdb"] / amounts[peer], target)

    peers = measurements.insert.keys() - {"lshdb", "datasketch"}
    if peers and trial.corpus.kind == "text":
        fastest = min(peers, key=measurements.insert.__getitem__)
        check_speed_up("insert_many from raw text", measurements.insert, fastest, 2)
    check_speed_up("query_many", measurements.batch, "gaoya", 2.5)
    check_speed_up("one query", measurements.query, "Lance", 50)
    check_speed_up("one query", measurements.query, "datasketch", 8)
    if trial.corpus.kind == "text":
        check_speed_up("one query", measurements.query, "gaoya", 1)
    check_multiple("file size", measurements.size, "Lance", 1)


def compare_token_lists(trial: Trial) -> None:
    """Load sets against rensa. Texts are shingled beforehand, up to ten million characters."""
    corpus = trial.corpus
    if corpus.kind == "text":
        corpus = corpus.take_prefix(len(corpus.ids), size=1e7)
        shingle = SHINGLERS[get_peer_unit(corpus)]
        corpus = replace(corpus, kind="set", values=list(map(shingle, corpus.values)))
    times = {}
    for engine_type in (Lshdb, Rensa) if "rensa" in trial.args.peers else (Lshdb,):
        warm_up(engine_type, corpus, trial.args)
        engine = engine_type(corpus, trial.args.scratch)
        times[engine.name] = trial.time_build(engine)
        engine.close()
    print_table(
        [f"bulk insert of {len(corpus.ids):,} token lists", "time", "tokens"],
        [[name, format_seconds(t), format_rate(corpus.size / t)] for name, t in times.items()],
    )
    if "rensa" in times:
        label = trial.format_label("insert_many from token lists, speed against rensa")
        trial.targets.check_at_least(label, times["rensa"] / times["lshdb"], 1)
