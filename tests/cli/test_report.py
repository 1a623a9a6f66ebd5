import os
import random
import re
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

from lshdb.report.differences import compare_elementwise, compare_texts
from tests.support.cli import make_text, run_cli, use_empty_directory, write_jsonl  # noqa: F401

MARKUP = "</td></table><script>document.title='run'</script><img src=x onerror=alert(1)>&amp;{{7}}"


def get_changed_runs(comparison):
    return [
        " ".join(run.text for runs in side for run in runs if run.role == "changed").split()
        for side in zip(*comparison.excerpts, strict=True)
    ]


def test_only_the_words_that_differ_are_marked():
    comparison = compare_texts(
        f"{make_text(1)} old {make_text(2)}", f"{make_text(1)} new {make_text(2)} tail"
    )
    assert get_changed_runs(comparison) == [["old"], ["new", "tail"]]
    assert get_changed_runs(compare_texts("今天天气很好", "今天天气不好")) == [["很"], ["不"]]
    assert get_changed_runs(compare_texts("a-b c", "a-d c", prose=False)) == [["a-b"], ["a-d"]]
    assert get_changed_runs(compare_texts("a b\n c", "a\nb d")) == [["c"], ["d"]]
    assert get_changed_runs(compare_elementwise("0 1 2 3", "1 2 2 0")) == [
        ["0", "1", "3"],
        ["1", "2", "0"],
    ]
    assert compare_texts("same", "same").identical


def test_a_difference_deep_in_a_long_text_is_found():
    before, after = make_text(1, 50_000), make_text(2, 50_000)
    comparison = compare_texts(f"{before} old {after}", f"{before} two words {after}")
    assert (get_changed_runs(comparison), comparison.complete) == (
        [["old"], ["two", "words"]],
        True,
    )
    assert not compare_texts(f"old {before} old", f"new {before} new").complete


def test_comparison_size_is_bounded():
    rng = random.Random(0)
    a, b = (" ".join(rng.choices([f"w{n}" for n in range(200)], k=50_000)) for _ in range(2))
    comparison = compare_texts(a, b)
    assert not comparison.complete
    assert sum(len(run.text) for excerpt in comparison.excerpts for run in excerpt.left) < 20_000


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.open_tags = Counter(), {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.open_tags.append(tag)
        assert not {"src", "href", "onerror"} & dict(attributes).keys()

    def handle_endtag(self, tag):
        while self.open_tags.pop() != tag:
            pass

    def handle_data(self, text):
        self.texts.setdefault(self.open_tags[-1] if self.open_tags else None, []).append(text)


@pytest.fixture
def records():
    return write_jsonl(
        "a.jsonl",
        [
            {"id": "pair", "text": make_text(2)},
            {"id": "copy", "text": make_text(2), MARKUP: MARKUP},
            {"id": MARKUP, "text": f"{make_text(1, 300)} "},
            {"id": "b\x1b", "text": f"{make_text(1, 300)} {MARKUP}"},
            {"id": "c", "text": f"{make_text(1, 300)} \ud83d"},
            {"id": "alone", "text": make_text(3)},
        ],
    )


def test_both_commands_report_the_same_groups(records):
    run_cli("add", "db", records)
    run_cli("report", "db", "-o", "stored.html")
    run_cli("dedupe", records, "--report", "files.html")
    stored, files = (ParsedPage(Path(name).read_text()) for name in ("stored.html", "files.html"))
    assert stored.texts["dd"] == files.texts["dd"] == ["6", "3", "3", "2", "0.8"]
    assert stored.texts["del"] == files.texts["del"]


def test_an_empty_input_has_a_report():
    run_cli("dedupe", "-", "--report", "report.html", input="")
    assert "There are no duplicates." in Path("report.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_the_charts_and_stored_text_stays_text(records, tmp_path):
    run_cli("dedupe", records, "--report", "report.html")
    flags = ["--headless", "--dump-dom", "--no-first-run"]
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags += [f"--disable-{feature}" for feature in disabled_features]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    url = (tmp_path / "report.html").as_uri()
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", url]
    page = ParsedPage(
        subprocess.run(command, capture_output=True, check=True, timeout=90).stdout.decode()
    )

    counts = {tag: page.tags[tag] for tag in ("svg", "polyline", "details", "script", "img")}
    assert counts == {"svg": 3, "polyline": 1, "details": 5, "script": 0, "img": 0}
    assert page.texts["title"][0] == "Near-duplicates in a.jsonl"
    assert page.texts["del"] == ["only in the duplicate", *[MARKUP, "\\ud83d"] * 2]
    assert {MARKUP, "b\\u001b"} <= set(page.texts["bdi"])


def test_report_of_dot_index_charts_scores_above_one():
    vectors = [{"vector": [length, 0.0]} for length in (2.0, 3.0, 4.0)]
    options = "--kind", "dot", "--threshold", 5, "--recall", 1, "--report", "report.html"
    run_cli("dedupe", write_jsonl("a.jsonl", vectors), *options)
    page = Path("report.html").read_text()
    assert "Exact dot product" in page
    assert re.findall(r"<title>([\d.]+): 1</title>", page) == ["6.05", "8"]
