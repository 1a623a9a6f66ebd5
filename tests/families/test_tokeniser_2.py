"""What tokeniser 2 distinguishes, and how indexes with tokeniser 1 keep working beside it."""

import hashlib
import itertools

import pytest

import lshdb
from lshdb.kinds.jaccard import _load_unicode_table
from tests.support.oracle import get_scored_ids, make_shingles

DIFFERENT_TEXTS = [
    ("C++", "C#"),
    ("C++", "C"),
    ("-250", "250"),
    ("it was -250 degrees", "it was 250 degrees"),
    ("a loss of -€5", "a loss of €5"),
    ("12 + 4", "12 * 4"),
    ("12 - 4", "12 4"),
    ("f(n - 1)", "f(n, 1)"),
    ("a < b", "a > b"),
    ("a ≤ b", "a ≥ b"),
    ("a != b", "a = b"),
    ("if (!done)", "if (done)"),
    ("x -= 1", "x = 1"),
    ("x = -y", "x = y"),
    ("3.14", "3 14"),
    ("p < .05", "p < 05"),
    ("5%", "$5"),
    ("5 €", "5 £"),
]
EQUAL_TEXTS = [
    ("Well, really! Is it so? Yes; quite: so.", "well really is it so yes quite so"),
    ("a well-known COVID-19 case", "a well known COVID 19 case"),
    ("a well\N{NON-BREAKING HYPHEN}known 3-way tie", "a well known 3 way tie"),
    ("“don\u2019t” «go» `now`", "\"don't\" 'go' now"),
    ("don\N{ACUTE ACCENT}t", "don\N{MODIFIER LETTER APOSTROPHE}t"),
    ("wait - what -- now… (yes)", "wait — what—now... yes"),
    ("It ended in 1999. 2000 began.", "It ended in 1999 2000 began"),
    ("\N{MINUS SIGN}250, 1990\N{EN DASH}95", "-250, 1990-95"),
    ("\uff23\uff0b\uff0b \uff13\uff0e\uff11", "C++ 3.1"),
    ("\U00016ea0", "\U00016ebb"),  # A case pair that is new in Unicode 17.
]


@pytest.mark.parametrize("shingle", ["word:1", "word:3", "char:4"])
def test_symbols_count_and_sentence_punctuation_does_not(db, shingle):
    index = db.create_index("docs", "text", shingle=shingle)
    pairs = DIFFERENT_TEXTS + EQUAL_TEXTS
    index.insert_many(range(len(pairs)), [stored for stored, _ in pairs])
    results = index.query_many([query for _, query in pairs], threshold=1)
    equal_pairs = [pair for id, pair in enumerate(pairs) if (id, 1) in get_scored_ids(results[id])]
    assert equal_pairs == EQUAL_TEXTS


@pytest.mark.parametrize("shingle", ["word:64", "char:64"])
def test_every_context_of_punctuation_equals_the_oracle(db, shingle):
    texts = ["".join(text) for text in itertools.product("-.! a7=今", repeat=4)]
    texts += [f"{a} - {b}" for a, b in itertools.product(["a", "ab", "7", "7a", "é", ""], repeat=2)]
    texts += [" " * 62 + text for text in texts[::7]]  # These cross a SIMD block.
    index = db.create_index("docs", "text", shingle=shingle, threshold=1)
    index.insert_many(range(len(texts)), texts)
    first_ids = {}
    expected = [
        first_ids.setdefault(frozenset(make_shingles(text, shingle)), id)
        for id, text in enumerate(texts)
    ]
    assert [hits[0].id for hits in index.query_many(texts, k=1)] == expected


def test_stored_index_keeps_its_tokeniser_until_reindex_changes_it(db):
    db.create_index("docs", "text", tokeniser=1).insert("cpp", "C++")
    index = db.create_index("docs", "text", exist_ok=True)
    index.reindex(threshold=0.7)
    assert (index.spec.tokeniser, get_scored_ids(index.query("C#"))) == (1, [("cpp", 1)])
    with pytest.raises(lshdb.SpecError, match="tokeniser"):
        db.create_index("docs", "text", tokeniser=2, exist_ok=True)
    index.reindex(tokeniser=2)
    assert (index.query("C#"), get_scored_ids(index.query("c++"))) == ([], [("cpp", 1)])
    assert db.check() == []


@pytest.mark.parametrize("tokeniser", [0, 3, "2", True, 1.0])
def test_unknown_tokeniser_raises(db, tokeniser):
    with pytest.raises(lshdb.Error, match="tokeniser"):
        db.create_index("docs", "text", tokeniser=tokeniser)


def test_merge_and_shards_require_one_tokeniser(tmp_path):
    paths = [tmp_path / "old", tmp_path / "new"]
    for tokeniser, path in enumerate(paths, 1):
        with lshdb.open(path, create=True) as db:
            db.create_index("docs", "text", tokeniser=tokeniser).insert(path.name, "C++")
    message = r"(?i)tokeniser=1.*tokeniser=2.*reindex"
    with pytest.raises(lshdb.SpecError, match=message):
        lshdb.open_shards(paths)
    with lshdb.open(paths[0]) as db:
        with pytest.raises(lshdb.SpecError, match=message):
            db.merge(paths[1])
        assert len(db["docs"]) == 1
        db["docs"].reindex(tokeniser=2)
        db.merge(paths[1])
        assert get_scored_ids(db["docs"].query("C++")) == [("old", 1), ("new", 1)]


@pytest.mark.parametrize(
    ("tokeniser", "digest"), [(1, "c3f476204e9c0820"), (2, "dc5c510e9772fc44")]
)
def test_unicode_tables_are_pinned(tokeniser, digest):
    assert hashlib.sha256(_load_unicode_table(tokeniser)).hexdigest()[:16] == digest
