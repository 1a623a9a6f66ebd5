"""Find a function of Python's library by saying what it should do.

    pip install huggingface_hub onnxruntime tokenizers
    python examples/semantic_search.py library.lsh "delete a folder and everything in it"
    python examples/semantic_search.py library.lsh "the middle value" --module statistics

The first run downloads all-MiniLM-L6-v2 (90 MB) and embeds the docstrings. Later runs find them in
the database, and embed only the question.
"""

import argparse
import importlib
import inspect
from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import lshdb

MODEL, DIMENSIONS = "Xenova/all-MiniLM-L6-v2", 384
MODULES = ("base64", "heapq", "itertools", "math", "os.path", "random", "shutil", "statistics")


class Embedder:
    """Turns texts into unit vectors, which are near if the texts have similar meanings."""

    def __init__(self) -> None:
        self._model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(64)
        self._tokenizer.enable_padding()

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        vectors = np.empty((len(texts), DIMENSIONS), np.float32)
        # Texts of similar length share a batch, so little work is spent on padding.
        order = np.argsort([len(text) for text in texts])
        for start in range(0, len(texts), 32):
            batch = order[start : start + 32]
            encoded = self._tokenizer.encode_batch([texts[row] for row in batch])
            ids = np.array([text.ids for text in encoded])
            mask = np.array([text.attention_mask for text in encoded])
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[batch] = (self._model.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors


def list_documented_functions() -> Iterator[tuple[str, dict[str, str]]]:
    """Each public function's full name, with its module and the start of its docstring."""
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), callable):
            if not name.startswith("_") and (doc := inspect.getdoc(function)):
                summary = " ".join(doc.partition("\n\n")[0].split())
                yield f"{module}.{name}", {"module": module, "summary": summary}


def search_functions(path: str, question: str, module: str | None = None) -> lshdb.Hits:
    embed = Embedder()
    with lshdb.open(path, create=True) as db:
        index = db.create_index("functions", "cosine", dim=DIMENSIONS, exist_ok=True)
        new_functions = {
            name: meta for name, meta in list_documented_functions() if name not in index
        }
        vectors = embed([f"{name}: {meta['summary']}" for name, meta in new_functions.items()])
        index.upsert_many(list(new_functions), vectors, new_functions.values())
        return index.query(embed([question])[0], k=5, where={"module": module} if module else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("database", help="a directory, created if it is missing")
    parser.add_argument("question")
    parser.add_argument("--module", choices=MODULES, help="search only this module")
    args = parser.parse_args()
    for name, score, meta in search_functions(args.database, args.question, args.module):
        print(f"{score:.2f}  {name:32} {(meta or {})['summary'][:80]}")
