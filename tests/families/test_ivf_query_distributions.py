"""The recall of the family "learned" for queries that are unlike the stored vectors."""

import numpy as np
import pytest

from lshdb.families.ivf import builder
from lshdb.families.ivf.probe_parameters import REDUCED_MARGINS
from tests.support.vectors import (
    KINDS,
    compute_scores,
    compute_top_k_recall,
    create_loaded_index,
    draw_noise,
    force_method,
    load_source_vectors,
)


def draw_decaying_clusters(count, dim):
    """Return clustered vectors with much of their variance outside the first 128 components."""
    centres = draw_noise(1, 300, dim)
    vectors = centres[np.arange(count) % 300] + draw_noise(2, count, dim)
    return vectors / np.float32(np.arange(10, 10 + dim) ** 0.55)


def create_unlike_queries(stored, held_out):
    a, b, c = np.split(held_out, 3)
    noise = draw_noise(3, *a.shape)
    return {
        "sums": a + b + c,
        "means": (a + b + c) / 3,
        "differences": a - b,
        "masked": a * (np.arange(a.shape[1]) % 2),
        "shifted": a + stored.std(),
        "rolled": np.roll(a, 3, axis=1),
        "noise": noise * np.sqrt(np.mean(a * a)),
        "noise around the mean": stored.mean(axis=0) + noise * stored.std(axis=0),
    }


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    ("kind", "data_set"), [*((kind, "source") for kind in KINDS), ("cosine", "clusters")]
)
def test_recall_holds_for_queries_unlike_the_data(db, monkeypatch, kind, data_set, format_version):
    vectors = (
        load_source_vectors(12_000) if data_set == "source" else draw_decaying_clusters(6450, 320)
    )
    stored, held_out = vectors[450:], vectors[:450]
    if format_version == 1:  # It stores the same bytes, except for this key.
        monkeypatch.setattr(builder, "REDUCED_MARGINS", "unused")
    index = create_loaded_index(db, kind, stored, family="learned")
    metadata = index._read(lambda state: state.reader.segments[0].metadata)
    assert (REDUCED_MARGINS in metadata) == (format_version == 2)
    force_method(index, "learned buckets")
    shortfalls = {}
    for name, queries in create_unlike_queries(stored, held_out).items():
        scores = compute_scores(kind, queries, stored)
        for recall in 0.8, 0.9, 0.99:
            results = index.query_many(queries, recall=recall)
            assert not results[0].guaranteed
            if (measured := compute_top_k_recall(kind, results, scores)) < recall - 0.02:
                shortfalls[name, recall] = measured
    assert shortfalls == {}
