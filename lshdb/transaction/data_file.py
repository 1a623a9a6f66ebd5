"""One connection's reference to the current data file, and its cached snapshot."""

from contextlib import suppress
from os import getpid

from lshdb.errors import Error
from lshdb.state.snapshot import Snapshot
from lshdb.storage.block_store import ReadTransaction
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.environment_registry import EnvironmentReference


class OpenDataFile:
    """Each running call references this object, which keeps the file mapped."""

    def __init__(self, directory: DatabaseDirectory) -> None:
        self.directory, self.pid = directory, directory.pid
        self._set_epoch(directory.epoch[0])
        directory.call_with_data_file(directory.shrink_oversized_file)
        self.path, self._reference = directory.call_with_data_file(
            lambda path: (path, EnvironmentReference(path, directory.timeout))
        )
        self.store = self._reference.store
        #: The latest snapshot, with the `map_version` of the block addresses that it caches.
        self._cache: tuple[int, Snapshot | None] = -1, None
        if self._reference.has_unpublished_commit and self.store.options.writable:
            # If the lock is held, its holder publishes the commit.
            with suppress(Error), directory.hold_writer_lock(wait=False):
                self.store.publish_last_commit()

    def _set_epoch(self, epoch: int) -> None:
        # During a replacement the epoch does not identify the file, so each call checks again.
        self.epoch = -1 if epoch & 1 else epoch

    def refresh(self) -> OpenDataFile:
        """Return this object, or its replacement after a fork or a change of data file."""
        directory = self.directory
        if self.pid != getpid():
            return OpenDataFile(DatabaseDirectory(directory.path, directory.timeout))
        epoch = directory.epoch[0]
        if directory.find_data_file() != self.path:
            return OpenDataFile(directory)
        self._set_epoch(epoch)
        return self

    def get_snapshot(self, reader: ReadTransaction) -> Snapshot:
        map_version, snapshot = self._cache
        if map_version != self.store.map_version:
            snapshot = None
        if snapshot is None or snapshot.head.commit_id != reader.commit_id:
            snapshot = Snapshot.load(self.store, reader, snapshot)
            self.cache_snapshot(snapshot)
        return snapshot

    def cache_snapshot(self, snapshot: Snapshot) -> None:
        self._cache = self.store.map_version, snapshot

    def get_write_base(self) -> Snapshot:
        """Return the last commit. It stays valid while the caller holds the writer lock."""
        store, (map_version, snapshot) = self.store, self._cache
        store.require_same_file(self.path)
        if (
            snapshot
            and map_version == store.map_version
            and store.has_written_last_commit(snapshot.head.commit_id)
        ):
            return snapshot
        reader = ReadTransaction()
        store.read_transactions[reader] = None
        try:
            store.begin_read(reader)
            if store.has_commit_after(reader.commit_id):
                store.publish_last_commit()
                store.begin_read(reader)
            return self.get_snapshot(reader)
        finally:
            del store.read_transactions[reader]
