"""Index and query texts and sets, against gaoya, Lance, rensa, FastSketchLSH and datasketch.

The threshold is 0.8, shingles are three words, and lshdb has its default recall and durability.
Peers have 16 bands of 6 hashes (FastSketchLSH: of 8), and their times include shingling. Queries
are 5,000 stored values with about one word in 35 replaced; Lance answers the first 300 and
datasketch the first 1,000. Recall and wrong hits count every stored match, by an exact search in
plain Python whose results are cached in DATA/truth. On Chinese, peers shingle by character and are
scored against an exact search that does the same. Peers ignore symbols, as does their oracle.

measures:
  insert   a bulk load, committed, and its size on disk
  query    one query at a time
  batch    all queries in one call
  tokens   a bulk load of ready-made token lists
  commit   one insert, committed and inside a transaction
  churn    queries after many single commits and 20% deletes
  threads  two threads calling query_many
  tokenisers  tokeniser 2 against tokeniser 1
  startup  the command's first-ever and later runs
"""

import argparse

from tools.benchmarks.harness import Targets, add_choices, load_corpus, print_heading
from tools.benchmarks.jaccard.comparison import compare_engines, compare_token_lists
from tools.benchmarks.jaccard.engines import PEERS
from tools.benchmarks.jaccard.startup import measure_startup
from tools.benchmarks.jaccard.trial import Trial
from tools.benchmarks.jaccard.workloads import (
    compare_tokenisers,
    measure_aged_index,
    measure_calling_threads,
    measure_single_inserts,
)

DATA_SETS = ("gcide", "linux", "help-zh", "debian-depends")

# These share one index of each library.
PEER_MEASURES = ("insert", "query", "batch")
OTHER_MEASURES = {
    "tokens": compare_token_lists,
    "commit": measure_single_inserts,
    "churn": measure_aged_index,
    "tokenisers": compare_tokenisers,
    "threads": measure_calling_threads,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--peers", PEERS)
    add_choices(parser, "--measures", [*PEER_MEASURES, *OTHER_MEASURES, "startup"])
    parser.add_argument("--commits", type=int, default=20_000, help="single commits for churn")


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names if set(args.measures) - {"startup"} else ():
        trial = Trial(load_corpus(args.data, name, args.limit), args, targets)
        print_heading(trial.corpus.title)
        if set(args.measures).intersection(PEER_MEASURES):
            compare_engines(trial)
        for measure, run_measure in OTHER_MEASURES.items():
            if measure in args.measures:
                run_measure(trial)
    if "startup" in args.measures:
        print_heading("Start-up")
        measure_startup(load_corpus(args.data, "gcide", args.limit or 10_000), args, targets)
    print_heading("Targets")
    targets.print_results()
