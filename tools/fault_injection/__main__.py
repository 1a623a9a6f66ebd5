"""python -m tools.fault_injection TRIAL"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.fault_injection import corruption, kills, page_parser, power_loss, signals, soak
from tools.fault_injection.child_process import TrialReport
from tools.fault_injection.index_cases import INDEX_CASES

#: Each trial's function and its default count.
_TRIALS: dict[str, tuple[Callable[..., TrialReport], int]] = {
    "kills": (kills.run_trial, 1000),
    "power-loss": (power_loss.run_trial, 2000),
    "power-loss-unsynced": (partial(power_loss.run_trial, sync=False), 200),
    "corruption": (corruption.run_trial, 2000),
    "signals": (signals.run_trial, 100_000),
    "page-parser": (page_parser.run_trial, 2000),
    "soak": (soak.run_trial, 600),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tools.fault_injection", description="Run a fault-injection trial."
    )
    parser.add_argument("trial", choices=_TRIALS, help="power-loss-unsynced is expected to fail")
    parser.add_argument("--count", type=int, help="kills, images, files, signals or seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=INDEX_CASES, default=list(INDEX_CASES))
    options = parser.parse_args()
    run_trial, default_count = _TRIALS[options.trial]
    directory = Path(tempfile.mkdtemp(prefix="lshdb-trial-"))
    report = run_trial(directory, options.cases, options.count or default_count, options.seed)
    for failure in report.failures:
        print(failure, file=sys.stderr)
    for name, count in [*sorted(report.counts.items()), ("failures", len(report.failures))]:
        print(f"{count:>12,}  {name}")
    if report.failures:
        print(f"the trial's files are in {directory}")
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
