"""What every benchmark topic shares: data, timing, the machine and Markdown output."""

from tools.benchmarks.harness.data import Corpus, find_data_file, load_corpus, load_vectors
from tools.benchmarks.harness.machine import (
    describe_hardware,
    measure_disk_bytes,
    measure_peak_heap,
    reset_path,
    run_python,
)
from tools.benchmarks.harness.options import add_choices
from tools.benchmarks.harness.report import (
    Targets,
    format_bytes,
    format_rate,
    format_seconds,
    print_heading,
    print_table,
)
from tools.benchmarks.harness.timing import time_best_of, time_call, time_per_call

__all__ = [
    "Corpus",
    "Targets",
    "add_choices",
    "describe_hardware",
    "find_data_file",
    "format_bytes",
    "format_rate",
    "format_seconds",
    "load_corpus",
    "load_vectors",
    "measure_disk_bytes",
    "measure_peak_heap",
    "print_heading",
    "print_table",
    "reset_path",
    "run_python",
    "time_best_of",
    "time_call",
    "time_per_call",
]
