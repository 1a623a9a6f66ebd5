import pytest

from lshdb.dedupe import pair_scoring
from lshdb.matching import assignment, decontamination, duplicates, tfidf


@pytest.fixture(params=[False, True], ids=["default_limits", "small_limits"])
def both_limits(request, monkeypatch):
    """Also run the test with limits that give a small input many blocks, chunks and rounds."""
    if request.param:
        monkeypatch.setattr(tfidf, "BLOCK_SIZE", 64)
        monkeypatch.setattr(pair_scoring, "CHUNK_BYTES", 1000)
        monkeypatch.setattr(assignment, "MAX_PAIRS_PER_ROUND", 20)
        monkeypatch.setattr(duplicates, "MAX_QUERIES_PER_STEP", 16)
        monkeypatch.setattr(duplicates, "MAX_PAIRS_PER_STEP", 10)
        monkeypatch.setattr(decontamination, "CHUNK_CHARACTERS", 1000)
