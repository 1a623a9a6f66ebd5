"""The semantic search example, with its real model."""

import runpy

import pytest

import lshdb

pytest.importorskip("onnxruntime", reason="onnxruntime has no build for this Python version")

from examples import semantic_search


@pytest.fixture(scope="module")
def _model():
    try:
        semantic_search.Embedder()
    except OSError as error:
        pytest.skip(f"{semantic_search.MODEL} cannot be fetched: {error}")


@pytest.mark.usefixtures("_model")
def test_functions_are_found_by_meaning_and_by_module(path, capsys, monkeypatch):
    question = "delete a folder and everything in it"
    assert semantic_search.search_functions(path, question)[0].id == "shutil.rmtree"
    with lshdb.open(path) as db:
        stored = list(db["functions"])

    monkeypatch.setattr("sys.argv", ["search", str(path), question, "--module", "os.path"])
    runpy.run_path(semantic_search.__file__, run_name="__main__")
    names = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert [name.rpartition(".")[0] for name in names] == ["os.path"] * 5
    with lshdb.open(path) as db:
        assert list(db["functions"]) == stored
