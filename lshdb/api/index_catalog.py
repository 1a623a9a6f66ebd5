"""Listing, creating and dropping indexes, which `Database` and `Transaction` share."""

from collections.abc import Iterator
from typing import Any

from lshdb.api.index import Index
from lshdb.common import limits
from lshdb.common.spec import check_options, format_options
from lshdb.errors import ExistsError, InvalidValueError, SpecError
from lshdb.families import require_registered
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.state.snapshot import make_missing_index_error
from lshdb.transaction.connection import Connection
from lshdb.transaction.write_transaction import WriteTransaction


def validate_index_name(name: Any) -> None:
    is_text = isinstance(name, str) and name.isprintable()
    if not is_text or not 0 < len(name.encode()) <= limits.NAME_BYTES:
        raise InvalidValueError(
            f"an index's name is printable text of 1 to {limits.NAME_BYTES} bytes, not {name!r:.80}"
        )


class IndexCatalog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names of the indexes."""
        return iter(self._connection.read(lambda provider: list(provider.get_index_names())))

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __getitem__(self, name: str) -> Index:
        """Raises NotFoundError, or UnknownFamilyError if the index's family is not registered."""
        index = Index(self._connection, name)
        require_registered(index.spec.family)
        return index

    def create_index(
        self, name: str, kind: str, *, exist_ok: bool = False, **options: Any
    ) -> Index:
        """Create an index of a `kind`, such as "text" or "cosine", with the options of `Spec`.

        If `name` is in use this raises ExistsError. With `exist_ok` it returns the existing index,
        or raises SpecError if that differs in an option given here.
        """
        validate_index_name(name)
        options = check_options(kind, options)

        def create_if_missing(transaction: WriteTransaction) -> None:
            if name not in transaction.get_index_names():
                block = IndexDefinition.encode_new(kind, options)
                definition = IndexDefinition(block, transaction.block_writer.add_block(block))
                transaction.set_state(name, IndexState(definition))
            elif not exist_ok:
                raise ExistsError(f"the index {name!r} exists; pass exist_ok=True to use it")

        if not (exist_ok and name in self):  # So an application's start-up waits for no writer.
            self._connection.run_in_transaction(create_if_missing)
        index, requested = self[name], {"kind": kind, **options}
        if not requested.items() <= (stored := index.spec.options()).items():
            raise SpecError(
                f"the index {name!r} exists with ({format_options(stored)}), but this call "
                f"requests ({format_options(requested)}); use another name, or change the index "
                "with reindex"
            )
        return index

    def drop_index(self, name: str) -> None:
        """Remove an index and its items. Raises NotFoundError."""

        def remove_index(transaction: WriteTransaction) -> None:
            if name not in transaction.get_index_names():
                raise make_missing_index_error(name, transaction.get_index_names())
            transaction.set_state(name, None)

        self._connection.run_in_transaction(remove_index)
