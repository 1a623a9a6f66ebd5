"""Flipped bits, lost sectors and truncations must cause no wrong result, and be repairable."""

import mmap
import random
import shutil
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import lshdb
from tools.fault_injection import oracle, workload
from tools.fault_injection.child_process import HUNG, ChildProcess, TrialReport, load_kernels
from tools.fault_injection.oracle import require
from tools.small_segments import small_segments

_PAGE_BYTES = mmap.PAGESIZE
_FILES_PER_DATABASE = 50
# A mode that is listed more often is drawn more often.
CORRUPTION_MODES = (
    *3 * ("bit anywhere",),
    *2 * ("bit in a page's start", "bit in a leaf", "bit in the header"),
    *("several bits", "sector overwritten", "truncation", "truncation"),
)


def corrupt_content(content: bytearray, mode: str, rng: random.Random) -> None:
    pages = range(0, len(content), _PAGE_BYTES)
    if mode == "truncation":
        del content[rng.choice([rng.randrange(len(content)), rng.choice(pages), pages[-1]]) :]
        return
    if mode == "sector overwritten":
        size = rng.choice((512, _PAGE_BYTES))
        offset = rng.randrange(0, len(content), size)
        content[offset : offset + size] = rng.choice((bytes(size), rng.randbytes(size)))
        return
    leaves = [
        offset
        for offset in pages
        if content[offset : offset + 8] == (offset // _PAGE_BYTES).to_bytes(8, "little")
    ]
    for _ in range(12 if mode == "several bits" else 1):
        offset = {
            "bit in a page's start": rng.choice(leaves) + rng.randrange(48),
            "bit in a leaf": rng.choice(leaves) + _PAGE_BYTES - 1 - rng.randrange(_PAGE_BYTES // 4),
            "bit in the header": rng.choice((0, _PAGE_BYTES)) + rng.randrange(152),
        }.get(mode, rng.randrange(len(content)))
        content[offset] ^= 1 << rng.randrange(8)


def _build_database(path: Path, names: Sequence[str], rng: random.Random) -> list[workload.Model]:
    """Return the model after each commit. Half of the databases are compacted near the end."""
    models = [{}, workload.create_database(path, names)]
    steps = workload.draw_history(rng, models[-1], 30)
    with small_segments() if rng.random() < 0.5 else nullcontext(), lshdb.open(path) as db:
        for step in steps:
            workload.apply_step(db, step)
            if step is steps[-4] and rng.random() < 0.5:
                db.compact()
        oracle.verify_database(db, [step.model])
    return models + [step.model for step in steps]


def _use_database(path: Path, model: workload.Model) -> str:
    """Read everything, write, and read again, as an application would."""
    try:
        with lshdb.open(path) as db:
            for step in [None, *workload.draw_history(random.Random(len(str(model))), model, 2)]:
                if step:
                    workload.apply_step(db, step)
                    model = step.model
                require(oracle.are_models_equal(oracle.read_model(db), model), "wrong items")
                oracle.verify_queries(db, model)
    except lshdb.CorruptionError, lshdb.FormatError:
        return "error raised"
    return "correct results"


def _reset_revisions(items: dict[int, workload.ItemModel]) -> dict[int, workload.ItemModel]:
    return {id: item._replace(revision=0) for id, item in items.items()}


def _losses_explain_difference(
    losses: list[lshdb.Loss], before: workload.Model, after: workload.Model
) -> bool:
    """Return whether `losses` describe exactly how `before` and `after` differ."""
    for name, (_, items) in before.items():
        index_losses = [loss for loss in losses if loss.index == name]
        kept_items = after[name].items if name in after else {}
        if any("earlier metadata" in loss.message for loss in index_losses):
            items, kept_items = _reset_revisions(items), _reset_revisions(kept_items)
        if any("deleted" in loss.message for loss in index_losses):  # Deleted items were restored.
            kept_items = {id: item for id, item in kept_items.items() if items.get(id) == item}
        if list(kept_items.items()) != [item for item in items.items() if item[0] in kept_items]:
            return False
        item_losses = [loss for loss in index_losses if "earlier metadata" not in loss.message]
        named_ids = {id for loss in item_losses for id in loss.ids}
        if not named_ids.isdisjoint(kept_items):
            return False
        unnamed_counts = [loss.unnamed for loss in item_losses]
        unnamed_ids = items.keys() - kept_items.keys() - named_ids
        if None not in unnamed_counts and len(unnamed_ids) != sum(filter(None, unnamed_counts)):
            return False
    return True


def _repair_database(path: Path, models: list[workload.Model], was_detected: bool) -> str:
    faults = lshdb.check(path)
    require(faults or not was_detected, "check missed it")
    if not faults:
        return "nothing to repair"
    with suppress(lshdb.CorruptionError):
        losses = lshdb.repair(path).losses
        with lshdb.open(path) as db:
            after = oracle.read_model(db)
            oracle.verify_database(db, [after])
        has_lost_commit = any(loss.index is None for loss in losses)
        possible_models = models if has_lost_commit else models[-1:]
        require(
            any(_losses_explain_difference(losses, model, after) for model in possible_models),
            f"losses {losses}",
        )
        return "repaired, with losses reported" if losses else "repaired in full"
    require(lshdb.check(path) == faults, "a failed repair changed the database")
    return "not repairable"


def run_trial(directory: Path, names: Sequence[str], count: int, seed: int) -> TrialReport:
    load_kernels(names)
    rng, report = random.Random(seed), TrialReport()
    for file_index in range(count):
        if file_index % _FILES_PER_DATABASE == 0:
            original = directory / f"{file_index}.lsh"
            models = _build_database(
                original, workload.select_cases(names, file_index // _FILES_PER_DATABASE), rng
            )
            [file] = original.glob("*.mdb")
        content, mode = bytearray(file.read_bytes()), rng.choice(CORRUPTION_MODES)
        corrupt_content(content, mode, rng)
        used_path, repaired_path = copies = directory / "used.lsh", directory / "repaired.lsh"
        for copy in copies:
            copy.mkdir()
            (copy / file.name).write_bytes(content)
        use_result = ChildProcess(partial(_use_database, used_path, models[-1])).wait_for_result()
        repair_result = ChildProcess(
            partial(_repair_database, repaired_path, models, use_result != "correct results")
        ).wait_for_result()
        if use_result.startswith((HUNG, "raised")) or repair_result.startswith(
            (HUNG, "raised", "died")
        ):
            report.failures.append(
                f"file {file_index} ({mode}): use: {use_result}; repair: {repair_result}"
            )
            (directory / f"failure-{file_index}.mdb").write_bytes(content)
        else:
            report.counts.update([f"use: {use_result}", f"repair: {repair_result}"])
        report.counts.update(["files", f"corruption: {mode}"])
        for copy in copies:
            shutil.rmtree(copy)
    return report
