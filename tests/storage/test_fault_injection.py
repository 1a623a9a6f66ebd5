"""A seeded slice of each fault-injection trial. docs/durability.md has the long runs."""

import shutil
import sys

import pytest

from tests.support.storage import ignore_fork_warning, requires_fork
from tools.fault_injection import corruption, kills, page_parser, power_loss, signals, soak
from tools.fault_injection.child_process import CAN_FORK
from tools.fault_injection.index_cases import INDEX_CASES

pytestmark = ignore_fork_warning
requires_preload = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


def test_killed_writers_lose_no_commit(tmp_path):
    kill_count = 25 if CAN_FORK else 10  # A spawned writer takes seconds to start.
    report = kills.run_trial(tmp_path, ["text", "cosine"], kill_count, seed=1)
    assert report.failures == []
    assert report.counts["kills"] == kill_count


@requires_preload
def test_power_loss_loses_no_commit(tmp_path):
    report = power_loss.run_trial(tmp_path, ["text"], 30, seed=1)
    assert report.failures == []
    assert report.counts["images"] == 30


@requires_preload
def test_power_loss_trial_fails_without_syncing(tmp_path):
    assert len(power_loss.run_trial(tmp_path, ["text"], 10, seed=1, sync=False).failures) >= 3


@requires_fork
def test_corruption_causes_no_wrong_result(tmp_path):
    report = corruption.run_trial(tmp_path, ["text", "cosine"], 40, seed=1)
    assert report.failures == []
    assert report.counts["use: error raised"] >= 10
    assert report.counts["repair: repaired in full"] >= 5


@requires_fork
def test_real_signals_cause_no_hang_and_leak_no_lock(tmp_path):
    report = signals.run_trial(tmp_path, ["text"], 600, seed=1)
    assert report.failures == []
    assert report.counts["signals"] == 600


def test_page_parser_agrees_with_lmdb(tmp_path):
    report = page_parser.run_trial(tmp_path, [], 25, seed=1)
    assert report.failures == []
    assert report.counts["commits"] == 25
    assert report.counts["trees of depth 2"] >= 5


@requires_fork
def test_snapshots_are_consistent_under_load(tmp_path):
    report = soak.run_trial(tmp_path, list(INDEX_CASES)[:2], 2, seed=1)
    # Two seconds are too short for memory use and file size to stabilise.
    assert [failure for failure in report.failures if "keeps growing" not in failure] == []
    assert report.counts["commits"] >= 5
    assert report.counts["snapshots"] >= 10
