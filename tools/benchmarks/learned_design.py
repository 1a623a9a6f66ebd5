"""The alternatives that family="learned" was chosen from, on a random sample of each data set.

All work on vectors after the family's transform: a rotation, and for long vectors also PCA.

measures:
  lists    the rows that each partition must scan for a recall
  codes    the best estimates that each code must have scored exactly for a recall
  speed    the time to make and to scan 2-bit codes, and 4-bit product codes of the same size
"""

import argparse

import numpy as np

from lshdb.families.ivf.transform import VectorTransform, get_sample_size
from lshdb.kernels.vectors.metrics import COSINE, EUCLIDEAN, Metric
from tools.benchmarks.harness import add_choices, print_heading
from tools.benchmarks.nearest.code_comparison import compare_codes, compare_speed
from tools.benchmarks.nearest.partition_comparison import Sample, compare_partitions
from tools.benchmarks.nearest.task import Task, Vectors, load_task

DATA_SETS = ("glove100", "fashion-mnist", "minilm")

_ROWS = 65_536
_MEASURES = {"lists": compare_partitions, "codes": compare_codes, "speed": compare_speed}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", _MEASURES)


def _draw_sample(task: Task) -> Sample:
    stored = task.stored[np.random.default_rng(0).permutation(len(task.stored))[:_ROWS]]
    metric: Metric = COSINE if task.kind == "cosine" else EUCLIDEAN
    transform = VectorTransform.train(stored[: get_sample_size(task.dim)], metric, len(stored), 0)

    def project_vectors(vectors: Vectors) -> Vectors:
        distances, products = transform.project_vectors(vectors)
        directions = products[: len(vectors), : transform.projected_dim]
        return (directions * (distances / transform.unit)[:, None]).astype(np.float32)

    return Sample(project_vectors(stored), project_vectors(task.queries))


def run(args: argparse.Namespace) -> None:
    for name in args.names:
        sample = _draw_sample(load_task(args.data, name, args.limit))
        rows, dims = sample.points.shape
        print_heading(f"{name}: {rows:,} × {dims}, {1 << sample.bits:,} lists")
        for measure in args.measures:
            _MEASURES[measure](sample)
