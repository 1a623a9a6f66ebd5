"""The tokeniser, against an independent one."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracle import compute_jaccard, get_scored_ids, make_shingles

LATIN = "a B c1 42 straße STRASSE ﬁne fine café cafe\u0301 ＦＵＬＬ İ ǅ ① naïve"
OTHERS = "привет ПРИВЕТ مرحبا नमस्ते 한국어 \u1112\u1161\u11ab σς 今 天気 カナ ｶﾞ ไทย 😀 👍🏽 ❤️"
GAPS = [" ", " ", " ", ", ", "\n", "_", "-", "\x00", "\u00a0", "。", "!", "x" * 70, " " * 70]
SYMBOLS = (
    "- - - . . ! + = -> * $ \\ ( ) 7 7 x € ≤ × \u2212 \u2013 \u2014 ＋ ． ½ \u00b4 \u02bc ` ≠ \x01"
)
PIECES = [*LATIN.split(), *OTHERS.split(), *GAPS, *SYMBOLS.split(), " - "]
texts = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


def compute_score(index, stored, query):
    index.upsert(0, stored)
    [hit] = index.query(query, threshold=0)
    return hit.score


@pytest.mark.parametrize("shingle", ["word:1", "word:3", "char:2", "char:5"])
@pytest.mark.parametrize("tokeniser", [1, 2])
def test_scores_equal_those_of_an_independent_tokeniser(db, shingle, tokeniser):
    index = db.create_index("docs", "text", shingle=shingle, tokeniser=tokeniser)

    @settings(max_examples=80)
    @given(texts, texts, texts)
    def check_score(shared, first, second):
        stored, query = first + shared, shared + second
        expected = compute_jaccard(
            *(make_shingles(text, shingle, tokeniser) for text in (stored, query))
        )
        assert compute_score(index, stored, query) == expected

    with db.transaction():
        check_score()


def test_short_and_wordless_texts_match_only_their_equals(db):
    index = db.create_index("docs", "text")
    texts = ["cat", "dog", "cat", "", "!!!"]
    index.insert_many(range(5), texts)
    hit_ids = [[hit.id for hit in hits] for hits in index.query_many([*texts, "???", "CAT."])]
    assert hit_ids == [[0, 2], [1], [0, 2], [3], [4], [], [0, 2]]


def test_chinese_is_shingled_by_character(db):
    index = db.create_index("docs", "text")
    index.insert_many(
        ["walk", "book"], ["今天天气很好我们一起去公园散步", "这本书的内容非常有趣值得一读"]
    )
    assert get_scored_ids(index.query("今天天气很好我们一起去公园散步吧")) == [("walk", 13 / 14)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ذهب الولد إلى المدرسة صباحا", "تشرق الشمس كل يوم هناك"),
        ("आज मौसम बहुत अच्छा है", "मुझे किताबें पढ़ना पसंद था"),
        ("Сегодня очень хорошая погода", "Он читает интересную книгу"),
    ],
)
def test_different_sentences_share_nothing_in_any_script(db, first, second):
    index = db.create_index("docs", "text")
    assert (compute_score(index, first, second), compute_score(index, first, first.upper())) == (
        0,
        1,
    )


def test_normal_forms_score_one_and_text_is_stored_unchanged(db):
    index = db.create_index("docs", "text")
    decomposed = unicodedata.normalize("NFD", "un café noir")
    assert compute_score(index, decomposed, "un café noir") == 1
    index.insert(1, "a lone surrogate: \udc80")
    assert [item.value for item in index.items()] == [decomposed, "a lone surrogate: \udc80"]


def test_compressed_text_round_trips_and_scores_exactly(db):
    index = db.create_index("docs", "text")
    words = [f"word{number % 5000} и" for number in range(12_000)]
    text, changed = " ".join(words), " ".join([*words, "the end"])
    index.insert("long", text)
    assert index["long"].value == text
    assert get_scored_ids(index.query(changed)) == [
        ("long", compute_jaccard(make_shingles(text), make_shingles(changed)))
    ]


def test_a_text_may_grow_many_times_when_normalised(db):
    index = db.create_index("docs", "text", shingle="word:1")
    assert (
        compute_score(index, "\ufdfa " * 5000 + "x", unicodedata.normalize("NFKC", "\ufdfa"))
        == 4 / 5
    )
