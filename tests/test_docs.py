"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(page):
    return page.read_text("utf-8")


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(read_page(p))], ids=get_relative_path
)
def test_examples_run(page, tmp_path, monkeypatch):
    module = ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for example in EXAMPLE.finditer(text := read_page(page)):
        lines_above = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_above + example[1], page, "exec"), vars(module))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read_page(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in find_anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_source_paths_exist(page):
    for path in re.findall(r"`((?:\w+/)+\w+\.py)`", read_page(page)):
        assert (ROOT / path).exists() or (ROOT / "lshdb" / path).exists(), path
