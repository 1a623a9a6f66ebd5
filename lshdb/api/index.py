"""The `Index` class: one named index of a database."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from lshdb.api.bulk_load import load_items
from lshdb.api.compilation import warm_up_index
from lshdb.common.compile_guard import StreamingMutation, mark_streaming
from lshdb.common.results import (
    Buckets,
    Duplicate,
    Explanation,
    Hit,
    HitArrays,
    Hits,
    Id,
    Item,
    Pair,
    Where,
)
from lshdb.common.search_types import make_search_parameters
from lshdb.common.spec import Spec
from lshdb.dedupe import self_join
from lshdb.dedupe.batch_match import match_many
from lshdb.dedupe.conditional_insert import ConditionalInsert, insert_many_if_unmatched
from lshdb.errors import InvalidValueError, NotFoundError
from lshdb.kinds.batches import ItemReader, encode_batches, encode_id_batches
from lshdb.search.filters import Filter
from lshdb.search.listing import count_items, find_item_row, get_items, list_items
from lshdb.search.searcher import Searcher, get_searcher
from lshdb.state.buckets import read_bucket_ids, summarize_buckets
from lshdb.state.index_state import IndexState
from lshdb.state.items import contains_id, get_item, iter_id_chunks
from lshdb.state.stats import compute_index_stats
from lshdb.storage.block_writer import BlockWriter
from lshdb.transaction.connection import StateProvider
from lshdb.write import mutations
from lshdb.write.metadata_updates import update_metadata, update_metadata_rows
from lshdb.write.reindex import rebuild_index

if TYPE_CHECKING:
    from lshdb.tuning import Audit, Tuning

type Metas = Iterable[Mapping[str, Any] | None] | None


class IndexConnection(Protocol):
    """What an `Index` needs from a database or from a set of shards."""

    @property
    def path(self) -> object: ...

    def read[Result](self, function: Callable[[StateProvider], Result], /) -> Result: ...

    def iterate_chunks[Result](
        self, function: Callable[[StateProvider], Iterator[Iterable[Result]]], /
    ) -> Iterator[Result]: ...

    def apply_mutation(
        self, name: str, mutate: Callable[[IndexState, BlockWriter], IndexState], /
    ) -> int: ...

    def require_writable(self) -> None: ...


class Index:
    """A handle from `db[name]` or `db.create_index`, safe to share among threads.

    A read sees one commit, and never waits for a writer. A write is all or nothing. Outside
    `db.transaction()` it is a transaction of its own: it waits for other writers and for the disk.
    The first call of each method on a machine also compiles its kernels; see `warm_up`.

    Besides the errors that a method names:

    - Any call raises InvalidValueError, InvalidTypeError or LimitError for bad input, NotFoundError
      if the index has been dropped, ClosedError after `close`, and CorruptionError for damage.
    - A write raises LockTimeoutError after waiting for the database's `timeout`, ReadOnlyError in
      a read-only database or a snapshot, and DiskFullError or StorageError for an I/O error.
    - An iterator holds its snapshot until it ends or is dropped. One that began in a transaction
      or a snapshot raises TransactionError outside it.
    """

    def __init__(self, connection: IndexConnection, name: str) -> None:
        self._connection = connection
        self.name = name

    def __repr__(self) -> str:
        return f"<lshdb.Index {self.name!r} of {self._connection.path}>"

    def _read[Result](self, function: Callable[[IndexState], Result]) -> Result:
        return self._connection.read(lambda provider: function(provider.get_state(self.name)))

    def _iterate[Result](
        self, function: Callable[[IndexState], Iterator[Iterable[Result]]]
    ) -> Iterator[Result]:
        return self._connection.iterate_chunks(
            lambda provider: function(provider.get_state(self.name))
        )

    # Writing

    def insert(self, id: Id, value: Any, meta: Mapping[str, Any] | None = None) -> None:
        """Store an item. Waits for other writers; raises ExistsError if the id exists."""
        self._write_item(id, value, meta, replace=False)

    def upsert(self, id: Id, value: Any, meta: Mapping[str, Any] | None = None) -> None:
        """Store an item as the newest, replacing any with this id. Waits for other writers."""
        self._write_item(id, value, meta, replace=True)

    def _write_item(self, id: Any, value: Any, meta: Any, replace: bool) -> None:
        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            item = mutations.encode_item(state.definition.algorithm.kind, id, value, meta)
            return mutations.append_items(state, block_writer, [item], replace)

        self._connection.apply_mutation(self.name, mark_streaming(mutate, [value]))

    def insert_many(self, ids: Iterable[Id], values: Any, metas: Metas = None) -> None:
        """Store items from iterables of equal length, which may be larger than memory.

        Waits for other writers, and keeps them waiting while it reads the iterables. Raises
        ExistsError if an id exists or occurs twice, and TransactionError if an iterable itself
        writes to this index. An error about one item has its `id` and, for bad input, its `row`.
        """
        self._write_items(ids, values, metas, replace=False)

    def upsert_many(self, ids: Iterable[Id], values: Any, metas: Metas = None) -> None:
        """Like `insert_many`, but replace items whose id exists. Of equal ids, the last wins."""
        self._write_items(ids, values, metas, replace=True)

    def _write_items(self, ids: Any, values: Any, metas: Any, replace: bool) -> None:
        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            batches = encode_batches(state.definition.algorithm.kind, ids, values, metas)
            return mutations.append_batches(state, block_writer, batches, replace)

        self._connection.apply_mutation(self.name, mark_streaming(mutate, ids, values, metas))

    def insert_if_new(
        self,
        id: Id,
        value: Any,
        meta: Mapping[str, Any] | None = None,
        *,
        threshold: float | None = None,
        recall: float | None = None,
        where: Where = None,
    ) -> Hit | None:
        """Store an item and return None, unless one that passes `where` is within the threshold.

        Then store nothing, and return the best such item. Only a new item waits for other writers,
        and none comes between its last check and its insert. Raises ExistsError if the value is
        new but the id exists, and InvalidValueError if neither call nor index has a threshold.
        """
        self._connection.require_writable()
        conditional_insert = ConditionalInsert(id, value, meta, threshold, recall, where)
        if not self._read(conditional_insert.find_match):
            self._connection.apply_mutation(self.name, conditional_insert.insert_if_unmatched)
        return conditional_insert.hit

    def insert_many_if_new(
        self,
        ids: Iterable[Id],
        values: Any,
        metas: Metas = None,
        *,
        threshold: float | None = None,
        recall: float | None = None,
        where: Where = None,
    ) -> list[Hit | None]:
        """`insert_if_new` for each item in turn, as one write; so an item may match an earlier one.

        Of 16 or more matches, the one named may not be the best. It waits like `insert_many`, and
        raises like `insert_if_new`.
        """
        hits: list[Hit | None] = []
        item_filter = None if where is None else Filter(where)  # `mutate` may run twice.

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            batches = encode_batches(state.definition.algorithm.kind, ids, values, metas)
            state, hits[:] = insert_many_if_unmatched(
                state, block_writer, batches, threshold, recall, item_filter
            )
            return state

        mutation = mark_streaming(mutate, ids, values, metas, where, searches=True)
        self._connection.apply_mutation(self.name, mutation)
        return hits

    def load(
        self, ids: Iterable[Id], values: Any, metas: Metas = None, *, step: int = 1_000_000
    ) -> int:
        """Insert items with a commit for every `step` of them; return how many were added.

        This alone among the writes is not atomic, but it can be repeated after a failure: an item
        that is stored already is skipped. An id stored with other content raises ExistsError.
        Each step waits for other writers, and releases the writer lock when it ends.
        """
        return load_items(
            lambda mutate: self._connection.apply_mutation(self.name, StreamingMutation(mutate)),
            ItemReader(ids, values, metas),
            step,
        )

    def reindex(self, **options: Any) -> None:
        """Hash the stored items again under changed `create_index` options, in one transaction.

        Rows and tables are derived again if the threshold, the recall, the family or one of them
        changes. None sets an option to its default. Until the commit, readers see the old index
        and writers wait.
        Raises SpecError for an option that is invalid or cannot change.
        """
        self._connection.apply_mutation(self.name, partial(rebuild_index, options))

    def delete(self, id: Id) -> bool:
        """Remove an item; return whether it existed. Waits for other writers."""
        return self.delete_many([id]) == 1

    def delete_many(self, ids: Iterable[Id]) -> int:
        """Remove items; return how many existed. Waits like `insert_many`."""

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            return mutations.delete_ids(state, block_writer, encode_id_batches(ids))

        return -self._connection.apply_mutation(self.name, mark_streaming(mutate, ids))

    def delete_where(self, where: Mapping[str, Any]) -> int:
        """Remove the items that pass `where`; return their count. Waits for other writers.

        Raises InvalidValueError for an empty filter.
        """
        item_filter = Filter.parse_nonempty(where, "delete_where")

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            global_rows = item_filter.select_rows(state.reader).list_rows()
            return mutations.delete_rows(state, block_writer, global_rows)

        return -self._connection.apply_mutation(self.name, mutate)

    def update_meta(self, id: Id, changes: Mapping[str, Any]) -> None:
        """Merge the top-level keys of `changes` into an item's metadata. Waits for other writers.

        The item keeps its position in the insertion order, and its value is not hashed again.
        Raises NotFoundError if there is no such item.
        """
        self.update_meta_many([id], [changes])

    def update_meta_many(self, ids: Iterable[Id], changes: Iterable[Mapping[str, Any]]) -> None:
        """`update_meta` for each id and its changes, as one write. Waits like `insert_many`."""

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            return update_metadata(state, block_writer, ids, changes)

        self._connection.apply_mutation(self.name, mark_streaming(mutate, ids, changes))

    def update_meta_where(self, where: Mapping[str, Any], changes: Mapping[str, Any]) -> int:
        """`update_meta` for every item that passes `where`, as one write; return their count.

        Raises InvalidValueError for an empty filter.
        """
        item_filter = Filter.parse_nonempty(where, "update_meta_where")
        updated_count = 0

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            nonlocal updated_count
            global_rows = item_filter.select_rows(state.reader).list_rows()
            updated_count = len(global_rows)
            return update_metadata_rows(state, block_writer, global_rows, changes)

        self._connection.apply_mutation(self.name, mutate)
        return updated_count

    def set_properties(self, properties: Mapping[str, Any]) -> None:
        """Replace `properties`. They hold the same types as metadata. Waits for other writers."""

        def mutate(state: IndexState, block_writer: BlockWriter) -> IndexState:
            return mutations.set_properties(state, block_writer, properties)

        self._connection.apply_mutation(self.name, mutate)

    # Reading

    @property
    def spec(self) -> Spec:
        """The index's kind, search defaults and hash parameters."""
        return self._read(lambda state: state.definition.spec)

    @property
    def properties(self) -> dict[str, Any]:
        """A copy of the application's metadata about the whole index, such as a model's name."""
        return self._read(lambda state: state.definition.properties)

    def __len__(self) -> int:
        return self._read(len)

    def count(self, where: Where = None) -> int:
        """The number of items that pass `where`."""
        return self._read(lambda state: count_items(state, where))

    def __contains__(self, id: object) -> bool:
        return self._read(lambda state: contains_id(state, id))

    def get(self, id: Id) -> Item | None:
        """The item with this id, or None."""
        return self._read(lambda state: get_item(state, id))

    def get_many(self, ids: Iterable[Id]) -> list[Item | None]:
        """`get` for each id, on one snapshot."""
        return self._read(lambda state: get_items(state, ids))

    def __getitem__(self, id: Id) -> Item:
        """The item with this id. Raises NotFoundError, a KeyError, if there is none."""
        item = self.get(id)
        if item is None:
            raise NotFoundError(f"index {self.name!r} has no item {reprlib.repr(id)}")
        return item

    def __iter__(self) -> Iterator[Id]:
        """The ids, in insertion order."""
        return self._iterate(iter_id_chunks)

    def items(
        self, where: Where = None, limit: int | None = None, after: Id | None = None
    ) -> Iterator[Item]:
        """The items that pass `where`, in insertion order. The iterator holds a snapshot.

        For a page, pass its size as `limit`, and the last id of the previous page as `after`.
        Raises NotFoundError if no item has the id `after`.
        """
        return self._iterate(lambda state: list_items(state, where, limit, after))

    def query(
        self,
        value: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        with_values: bool = False,
    ) -> Hits:
        """The items nearest to `value` that pass `where`, with exact scores.

        With a threshold, this call's or the index's, these are all the items within it, truncated
        to `k` only if `k` is given. Otherwise they are the `k` nearest. With `with_values`, each
        hit also has the stored `value`.
        """
        return self._connection.read(
            lambda provider: get_searcher(
                provider.get_state(self.name), k, threshold, recall, where, measure
            ).query_one(value, with_values)
        )

    def query_by_id(
        self,
        id: Id,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        with_values: bool = False,
        include_self: bool = False,
    ) -> Hits:
        """`query` with the value of a stored item, which is not a hit unless `include_self` is set.

        The item itself need not pass `where`. Raises NotFoundError if there is no such item.
        """

        def run_query(state: IndexState) -> Hits:
            global_row = find_item_row(state, id, "id")
            hit_count = make_search_parameters(state.definition.spec, k, threshold).k
            searcher = get_searcher(
                state, hit_count and hit_count + 1, threshold, recall, where, measure
            )
            hits = searcher.query_stored(global_row, with_values)
            hits[:] = [hit for hit in hits if include_self or hit.id != id][:hit_count]
            return hits

        return self._read(run_query)

    @overload
    def query_many(
        self,
        values: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        with_values: bool = False,
        arrays: Literal[False] = False,
    ) -> list[Hits]: ...

    @overload
    def query_many(
        self,
        values: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        arrays: Literal[True],
    ) -> HitArrays: ...

    def query_many(
        self,
        values: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        with_values: bool = False,
        arrays: bool = False,
    ) -> list[Hits] | HitArrays:
        """`query` for each value, on one snapshot and on all cores.

        With `arrays`, the result is a few arrays rather than an object for each hit.
        """
        if arrays and with_values:
            raise InvalidValueError("arrays=True has no values; pass its ids to get_many instead")

        def run_query(state: IndexState) -> list[Hits] | HitArrays:
            searcher = Searcher(state, k, threshold, recall, where, measure)
            return (
                searcher.query_many_as_arrays(values)
                if arrays
                else searcher.query_many(values, with_values)
            )

        return self._read(run_query)

    def explain(
        self,
        value: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
    ) -> Explanation:
        """Run `query`, and return its hits with its plan, its work and its time."""
        return self._read(
            lambda state: Searcher(state, k, threshold, recall, where, measure).explain_query(value)
        )

    def match_many(
        self,
        values: Any,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
    ) -> list[Hit | None]:
        """For each value, the best stored item within the threshold, or None. Nothing is written.

        Of 16 or more matches any may be named, so unlike `query_many` its time does not grow
        with the number of near copies.
        `values` may be larger than memory. Raises InvalidValueError if there is no threshold.
        """
        return self._read(lambda state: match_many(state, values, threshold, recall, where))

    def pairs(
        self, threshold: float | None = None, *, recall: float | None = None, where: Where = None
    ) -> Iterator[Pair]:
        """Each pair within the threshold, among the items that pass `where`, with its exact score.

        Pairs come in the insertion order of their later item, best first. Like `duplicates` and
        `clusters`, this finds each pair with probability `recall`, holds a snapshot, and raises
        InvalidValueError if neither the call nor the index has a threshold.
        """
        return self._iterate(
            lambda state: self_join.iter_pair_chunks(
                self_join.open_join(state, threshold, recall, where)
            )
        )

    def duplicates(
        self, threshold: float | None = None, *, recall: float | None = None, where: Where = None
    ) -> Iterator[Duplicate]:
        """The items to drop, in insertion order, so that no two kept ones are within the threshold.

        An item is dropped only for an earlier item that is kept. That is its best such match, or
        any one of them if it has 16 or more. Nothing is deleted. The first result takes the whole
        search, as in `clusters`.
        """
        return self._iterate(
            lambda state: self_join.iter_duplicate_chunks(
                self_join.open_join(state, threshold, recall, where)
            )
        )

    def clusters(
        self, threshold: float | None = None, *, recall: float | None = None, where: Where = None
    ) -> Iterator[list[Id]]:
        """The groups of two or more items that chains of pairs connect, all in insertion order.

        The two ends of a chain may be far apart; `duplicates` never chains.
        """
        return self._iterate(
            lambda state: self_join.iter_cluster_chunks(
                self_join.open_join(state, threshold, recall, where)
            )
        )

    def buckets(self, top: int = 10, samples: int = 3) -> Buckets:
        """A histogram of the buckets' sizes, and the `top` largest with `samples` ids of each."""
        return self._read(lambda state: summarize_buckets(state, top, samples))

    def bucket(self, table: int, key: int) -> list[Id]:
        """The ids in one bucket, in insertion order. An unknown table raises InvalidValueError."""
        return self._read(lambda state: read_bucket_ids(state, table, key))

    def audit(
        self,
        queries: Any = None,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        where: Where = None,
        measure: str | None = None,
        sample: int | None = None,
        seed: int = 0,
    ) -> Audit:
        """Measure the recall of `query` against an exact scan, on one snapshot.

        Without `queries`, stored items serve: `sample` of them, or by default as many as it takes.
        An item that finds itself does not count.
        """
        from lshdb.tuning.audit import audit_index

        item_filter = None if where is None else Filter(where)
        options = {"k": k, "threshold": threshold, "recall": recall, "measure": measure}
        return self._read(
            lambda state: audit_index(state, queries, sample, seed, item_filter, **options)
        )

    def tune(
        self,
        queries: Any = None,
        k: int | None = None,
        threshold: float | None = None,
        *,
        recall: float | None = None,
        family: str | None = None,
        max_bytes: int | None = None,
        sample: int | None = None,
        timed: bool = True,
        apply: bool = False,
    ) -> Tuning:
        """Predict the time, size and recall of other settings, for these queries or stored items.

        This builds trial indexes of up to `sample` items in a temporary directory and, if `timed`,
        fits the cost model to them. Only `apply` writes: it stores the costs, and reindexes with
        the best settings. It gives up a guaranteed recall only if `family` says so.
        """
        from lshdb.tuning.tune import TuningRequest, apply_tuning, tune_index

        request = TuningRequest(queries, k, threshold, recall, family, max_bytes, sample, timed)
        tuning = self._read(lambda state: tune_index(state, request, Index))
        if apply:
            self._connection.apply_mutation(self.name, partial(apply_tuning, tuning))
        return tuning

    def warm_up(self, value: Any = None) -> None:
        """Compile every kernel that a call on this index can need and that is not cached yet.

        Call it before `db.transaction()`, where a kernel compiles while other writers wait. Given
        any valid `value`, it also loads the kernels, so that no later call reads the cache. The
        index is neither changed nor locked.
        """
        warm_up_index(self._read(lambda state: state.definition), value)

    def stats(self) -> dict[str, Any]:
        """The spec, counts, bytes by component and segments, in types that JSON holds."""
        return self._read(compute_index_stats)
