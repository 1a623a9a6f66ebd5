"""Several databases read as one index."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NoReturn, Self

from lshdb.api.index import Index
from lshdb.api.shard_conflicts import require_distinct_ids
from lshdb.errors import (
    DatabaseNotFoundError,
    InvalidValueError,
    LimitError,
    NotFoundError,
    ReadOnlyError,
)
from lshdb.families import require_registered
from lshdb.maintenance.database_merge import require_same_hashing
from lshdb.state.index_state import IndexState, SegmentList
from lshdb.storage.segments import SegmentState
from lshdb.transaction.connection import Connection, StateProvider

type PathLike = str | os.PathLike[str]

SHARD_SUFFIX = ".lsh"
MAX_SHARDS = 10_000


def open_shards(paths: PathLike | Iterable[PathLike], index: str | None = None) -> Shards:
    """Read databases, or the `*.lsh` in a directory by order of name, as if they had been merged.

    `index` is needed if they have several. Its spec must be the same in all, or SpecError is
    raised. An id that is in two of them raises ExistsError, here or at the first call after the
    commit that added it.
    """
    if isinstance(paths, str | os.PathLike):
        directory = Path(paths)
        if not (paths := sorted(directory.glob(f"*{SHARD_SUFFIX}"))):
            raise DatabaseNotFoundError(
                f"there is no *{SHARD_SUFFIX} in {directory}; give a directory of shards, or a list"
            )
    shard_paths = [Path(path).absolute() for path in islice(paths, MAX_SHARDS + 1)]
    if len(shard_paths) > MAX_SHARDS:
        raise LimitError(f"paths has more than the limit of {MAX_SHARDS:,} shards")
    if not shard_paths or len({path.resolve() for path in shard_paths}) < len(shard_paths):
        raise InvalidValueError("give one or more shards, each of them once")
    with ExitStack() as stack:
        connections = []
        for path in shard_paths:
            connections.append(Connection(path, create=False, readonly=True, timeout=30.0))
            stack.callback(connections[-1].close)
        name = _get_only_name(connections[0]) if index is None else index
        shards = Shards(_ShardConnection(connections, name), name)
        require_registered(shards.spec.family)
        stack.pop_all()
    return shards


def _get_only_name(connection: Connection) -> str:
    names = connection.read(lambda provider: list(provider.get_index_names()))
    if len(names) != 1:
        raise NotFoundError(f"{connection.path} has the indexes {names}; choose one with index=")
    return names[0]


class Shards(Index):
    """A read-only `Index`. Each call sees the latest commit of every shard."""

    _connection: _ShardConnection

    def __reduce__(self) -> tuple[Any, ...]:
        return open_shards, (self._connection.shard_paths, self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every shard."""
        self._connection.close()


class _ShardSnapshot:
    """The shards at one commit each, with their segments concatenated in shard order."""

    def __init__(
        self, providers: list[StateProvider], name: str, previous: _ShardSnapshot | None
    ) -> None:
        self.providers = providers
        paths = [provider.store.path.parent for provider in providers]
        states = [_load_state(provider, name) for provider in providers]
        definitions = [state.definition for state in states]
        for first, second in pairwise(zip(paths, definitions, strict=True)):
            require_same_hashing(name, first, second)
        segment_states: list[SegmentState] = []
        for state in states:
            segment_states += state.segments.states
            segment_states += (
                [SegmentState(state.reader.segments[-1])] if state.write_buffer else []
            )
        self._state = IndexState(definitions[0], SegmentList(tuple(segment_states)))
        require_distinct_ids(
            {path: state.reader for path, state in zip(paths, states, strict=True)},
            previous._state.reader.segments if previous else (),
        )

    def get_state(self, name: str) -> IndexState:
        return self._state


def _load_state(provider: StateProvider, name: str) -> IndexState:
    try:
        return provider.get_state(name)
    except NotFoundError as error:
        error.location = str(provider.store.path.parent)
        raise


class _ShardConnection:
    """The `IndexConnection` of a `Shards`."""

    def __init__(self, connections: list[Connection], name: str) -> None:
        self._connections = connections
        self._name = name
        self._latest: _ShardSnapshot | None = None
        self.shard_paths = [connection.path for connection in connections]
        self.path = f"{len(connections)} shards from {connections[0].path}"

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._latest = None

    @contextmanager
    def _open_snapshot(self) -> Iterator[Any]:
        # An unfinished iterator holds a read transaction that is not bound to a thread.
        iterators = [
            connection.iterate_chunks(lambda provider: iter([[provider]]))
            for connection in self._connections
        ]
        try:
            snapshot, providers = self._latest, list(map(next, iterators))
            if snapshot is None or snapshot.providers != providers:
                snapshot = self._latest = _ShardSnapshot(providers, self._name, snapshot)
            yield snapshot
        finally:
            iterators.clear()

    def read[Result](self, function: Callable[[StateProvider], Result]) -> Result:
        with self._open_snapshot() as snapshot:
            return function(snapshot)

    def iterate_chunks[Result](
        self, function: Callable[[StateProvider], Iterator[Iterable[Result]]]
    ) -> Iterator[Result]:
        def iter_chunks() -> Iterator[Iterable[Result]]:
            with self._open_snapshot() as snapshot:
                chunks = function(snapshot)
                yield []
                # The first shard's connection detects `close` and `fork` between chunks.
                yield from self._connections[0].iterate_chunks(
                    lambda _: ([chunk] for chunk in chunks)
                )

        next(chunks := iter_chunks())
        return (result for chunk in chunks for result in chunk)

    def require_writable(self) -> NoReturn:
        raise ReadOnlyError("open_shards is read-only; to write, open one shard with lshdb.open")

    def apply_mutation(self, *_: object) -> NoReturn:
        self.require_writable()
