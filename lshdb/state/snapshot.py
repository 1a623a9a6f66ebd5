"""The whole database at one commit."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from lshdb.errors import NotFoundError
from lshdb.state.index_state import IndexState, load_state
from lshdb.storage.block_store import BlockStore, ReadTransaction
from lshdb.storage.catalog import Manifest, Root
from lshdb.storage.records import Head


def make_missing_index_error(name: object, names: Collection[str]) -> NotFoundError:
    existing = f"its indexes are {', '.join(map(repr, names))}" if names else "it has none yet"
    return NotFoundError(f"the database has no index {name!r}; {existing}")


class LoadedIndex(NamedTuple):
    """An index's state at the commit that wrote the block `manifest_id`."""

    manifest_id: int
    manifest: Manifest
    state: IndexState


class Snapshot:
    """Loads each index at its first use, which needs a read transaction or the writer lock."""

    def __init__(
        self, store: BlockStore, head: Head, root: Root, loaded: Mapping[str, LoadedIndex]
    ) -> None:
        """`loaded` holds indexes of this or other commits, whose unchanged parts are reused."""
        self.store, self.head, self.root = store, head, root
        self._states: dict[str, IndexState] = {}
        self._loaded = {name: index for name, index in loaded.items() if name in root.manifests}

    @classmethod
    def load(
        cls, store: BlockStore, reader: ReadTransaction, previous: Snapshot | None = None
    ) -> Snapshot:
        head = store.read_head(reader)
        return cls(store, head, Root.decode(head.root), previous._loaded.copy() if previous else {})

    def create_successor(self, head: Head, root: Root, loaded: dict[str, LoadedIndex]) -> Snapshot:
        """Return the snapshot of a commit that this process has made, without reading it back."""
        return Snapshot(self.store, head, root, self._loaded | loaded)

    def get_index_names(self) -> Collection[str]:
        return self.root.manifests.keys()

    def find_loaded(self, name: str) -> LoadedIndex | None:
        """Return the index `name` if it is loaded at this commit."""
        index = self._loaded.get(name)
        return index if index and index.manifest_id == self.root.manifests[name] else None

    def read_manifest(self, name: str) -> Manifest:
        if name not in self.root.manifests:
            raise make_missing_index_error(name, self.get_index_names())
        return Manifest.decode(self.store.read_block(self.root.manifests[name]))

    def get_state(self, name: str) -> IndexState:
        state = self._states.get(name)
        if state is None:
            # Threads may load it concurrently, and a writer among them relies on its identity.
            index = self.find_loaded(name) or self._load_index(name)
            state = self._states.setdefault(name, index.state)
        return state

    def _load_index(self, name: str) -> LoadedIndex:
        manifest, previous = self.read_manifest(name), self._loaded.get(name)
        state = load_state(self.store, manifest, previous.state if previous else None)
        index = self._loaded[name] = LoadedIndex(self.root.manifests[name], manifest, state)
        return index
