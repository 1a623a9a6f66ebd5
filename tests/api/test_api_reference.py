"""The signatures in docs/api.md are those of the source."""

from tools.api_reference import PAGE, render_page


def test_signatures_are_current():
    page = PAGE.read_text("utf-8")
    assert "def query_by_id(" in page
    assert page == render_page(page), "run `python -m tools.api_reference`"
