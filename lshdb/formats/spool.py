"""An append-only sequence in a temporary file, for values that would not fit on the heap."""

import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import Any, Self


class Spool(Sequence[Any]):
    """Call `finish` after the last `extend`. From then on, any thread may read elements."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__.
        self._offsets = array("q", [0])
        self._content: mmap.mmap | bytes = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._content, mmap.mmap):
            self._content.close()
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:  # type: ignore[override]
        return pickle.loads(self._content[self._offsets[index] : self._offsets[index + 1]])

    def extend(self, values: Iterable[Any]) -> None:
        pickles = list(map(pickle.dumps, values))
        self._file.write(b"".join(pickles))
        offsets = accumulate(map(len, pickles), initial=self._offsets[-1])
        self._offsets.extend(islice(offsets, 1, None))

    def finish(self) -> None:
        if len(self):
            self._file.flush()
            self._content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
