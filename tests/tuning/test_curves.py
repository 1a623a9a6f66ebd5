import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import lshdb
from lshdb.common.spec import VECTOR_KINDS, make_spec
from lshdb.families import find_family
from lshdb.families.collision_probability import _FORMULAS
from lshdb.tuning import Curve, curve, hit_probability
from tests.support.cli import ROOT, run_cli, run_cli_json, use_empty_directory  # noqa: F401
from tools import audio_fingerprints

FINGERPRINTS = {0.7: 10_000_000, 0.9: 10_000, 1.0: 10}


def compute_expected_probability(p, rows, tables):
    return 1 - (1 - p**rows) ** tables


@pytest.mark.parametrize(
    ("rows", "tables", "score", "probability"),
    [
        (1, 10, 0.4, "0.994"),
        (1, 10, 0.2, "0.893"),
        (25, 40, 0.9, "0.949"),
        (25, 40, 0.7, "0.0054"),
        (6, 16, 0.8, "0.992"),
    ],
)
def test_known_values(rows, tables, score, probability):
    digits = len(probability) - 2
    assert f"{hit_probability(score, rows, tables):.{digits}f}" == probability
    assert f"{curve('set', rows=rows, tables=tables).probability(score):.{digits}f}" == probability


def test_the_fingerprint_case_checks_about_63_000_items():
    fingerprints = curve("set", rows=25, tables=40)
    assert round(fingerprints.candidates(FINGERPRINTS), -3) == 63_000
    assert curve("set", threshold=0.9, recall=0.949, skip=0.7, leak=0.0054).spec.tables == 40


def test_each_kind_has_its_own_collision_probability():
    banding = {"rows": 1, "tables": 1}
    assert curve("cosine", **banding).probability(0.5) == pytest.approx(2 / 3)
    assert curve("hamming", bits=64, **banding).probability(16) == pytest.approx(0.75)
    assert curve("weighted", **banding).probability(0.3) == pytest.approx(0.3)
    assert curve("euclidean", **banding).probability(1) == pytest.approx(0.3687, abs=1e-4)


# The random projection families are no `Family`, and have no formula besides the one tested above.
@pytest.mark.parametrize(
    ("kind", "family"), [key for key in _FORMULAS if key[0] not in VECTOR_KINDS]
)
def test_curve_uses_the_collision_probability_of_the_family(kind, family):
    size = {"bits": 64} if kind == "hamming" else {}
    spec = make_spec(kind, size | {"family": family})
    for score in (0, 0.3, 1):
        expected = find_family(spec).collision_probability(spec, score)
        assert curve(kind, rows=1, tables=1, **size).probability(score) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("threshold", "recall", "skip", "leak"),
    [(0.8, 0.99, 0.5, 0.05), (0.9, 0.9, 0.6, 0.001), (0.5, 0.95, 0.1, 0.01), (0.4, 0.9, 0.2, 0.7)],
)
def test_derived_table_count_matches_exhaustive_search(threshold, recall, skip, leak):
    tables, rows = min(
        (tables, rows)
        for rows in range(1, 40)
        for tables in range(1, 200)
        if compute_expected_probability(threshold, rows, tables) >= recall
        and compute_expected_probability(skip, rows, tables) <= leak
    )
    derived = curve(threshold=threshold, recall=recall, skip=skip, leak=leak)
    assert (derived.rows, derived.tables) == (rows, tables)
    constraints = {
        "threshold": threshold,
        "recall": recall,
        "skip": skip,
        "leak": leak,
        "items": 1000,
    }
    assert curve(**constraints, max_bytes=derived.bytes(1000)) == derived
    with pytest.raises(lshdb.SpecError, match=r"the closest, rows=|takes at least"):
        curve(**constraints, max_bytes=derived.bytes(1000) - 1)


def test_a_curve_describes_the_index_that_its_options_create(db):
    index = db.create_index("sets", "set", threshold=0.7)
    index.insert_many(range(500), ([n, n + 1] for n in range(500)))
    planned = curve("set", threshold=0.7)
    assert Curve.of(index.spec) == planned
    assert planned.bytes(500) == index.stats()["bytes"]["postings"]
    assert planned.probability(0.7) == index.query([1, 2]).recall
    assert Curve.of(db.create_index("vectors", "cosine", dim=4).spec) is None


@pytest.mark.parametrize("kind", ["set", "cosine", "euclidean", "hamming"])
def test_score_at_inverts_the_curve_and_points_span_it(kind):
    s_curve = curve(kind, rows=4, tables=9, bits=64 if kind == "hamming" else None)
    assert s_curve.probability(s_curve.score_at(0.3)) == pytest.approx(0.3)
    scores, probabilities = s_curve.points(11)
    assert scores == sorted(scores)
    assert max(probabilities) == pytest.approx(1)
    assert min(probabilities) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.8, "skip": 0.9}, "worse score than the threshold"),
        ({"max_bytes": 100}, "number of items"),
        ({"kind": "cosine"}, "needs a threshold"),
        ({"kind": "hamming", "threshold": 3}, "needs bits"),
        ({"threshold": 0}, "no tables within the limits"),
        ({"threshold": math.nan}, "between 0 and 1"),
        ({"kind": "set", "family": "simhash"}, "is for cosine"),
        ({"rows": 1000, "tables": 1000}, "past the limits"),
        ({"row": 3}, "no option 'row'"),
    ],
)
def test_impossible_curves_are_explained(options, message):
    with pytest.raises(lshdb.Error, match=message):
        curve(**options)


def test_the_terminal_plot_puts_each_point_at_its_height():
    lines = curve(rows=1, tables=1, threshold=0.5).plot(35).splitlines()
    assert max(map(len, lines)) <= 35
    plot_rows = [line[6:].ljust(25) for line in lines[:13]]
    heights = [12 - [line[column] for line in plot_rows].index("*") for column in range(25)]
    assert heights[::2] == list(range(13))
    assert plot_rows[0][12] == ":"


def test_the_command_shows_a_derived_curve_with_its_candidates_bytes_and_plot():
    groups = [f"--population={score}:{count}" for score, count in FINGERPRINTS.items()]
    constraints = ["--threshold", 0.9, "--recall", 0.949, "--skip", 0.7, "--leak", 0.0054]
    constraints += ["--items", 10**7]
    [result] = run_cli_json(
        "curve", *constraints, *groups, "--max-bytes", "3.2GB", "--plot", "curve.svg"
    )
    assert (result["rows"], result["tables"], result["table_bytes"]) == (25, 40, 3_200_000_000)
    assert round(result["candidates"], -3) == 63_000
    assert ElementTree.parse("curve.svg").getroot().tag.endswith("svg")
    assert "the closest" in run_cli("curve", *constraints, "--max-bytes", "3GB", code=2).stderr
    assert ".svg, .png" in run_cli("curve", "--plot", "curve.txt", code=2).stderr


def test_the_command_never_imports_numba(db, path):
    db.create_index("texts", "text", rows=6, tables=16).insert("a", "some text")
    script = f"""if True:
        import sys
        from lshdb.cli.main import cli
        for arguments in [{str(path)!r}], ["--kind", "cosine", "--threshold", "0.9"], []:
            cli(["curve", *arguments], standalone_mode=False)
        assert "numba" not in sys.modules"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "0.8000 0.9923" in " ".join(process.stdout.split())


def test_the_fingerprint_example_measures_what_the_formula_gives(capsys):
    audio_fingerprints.main(["--items", "25000"])
    lines = capsys.readouterr().out.replace(",", "").splitlines()
    rows = {row[1].strip(): row[2:5] for line in lines if len(row := line.split("|")) > 1}
    for label, score in ("0.854", 35 / 41), ("0.810", 34 / 42), ("0.900 other queries", 0.9):
        clips, _, found_count = map(float, rows[label])
        assert found_count / clips == pytest.approx(
            compute_expected_probability(score, 25, 40), abs=0.05
        )
    assert f"checked {rows['all'][2].strip()} candidates and returned 10 clips" in lines[-1]
