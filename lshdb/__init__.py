"""An embedded, persistent, transactional index for similarity search."""

from lshdb.api.compilation import compile_kernels
from lshdb.api.database import Database, check, open, repair
from lshdb.api.index import Index
from lshdb.api.shards import Shards, open_shards
from lshdb.api.transaction import Transaction
from lshdb.common.maintenance_results import Fault, Loss, Repair
from lshdb.common.results import (
    Bucket,
    Buckets,
    Duplicate,
    Explanation,
    Hit,
    HitArrays,
    Hits,
    Item,
    Pair,
)
from lshdb.common.spec import Spec
from lshdb.common.thread_pool import set_threads
from lshdb.errors import (
    ClosedError,
    ClusterError,
    CorruptionError,
    DatabaseNotFoundError,
    DiskFullError,
    Error,
    ExistsError,
    FormatError,
    InvalidTypeError,
    InvalidValueError,
    LimitError,
    LockTimeoutError,
    MissingExtraError,
    NotFoundError,
    ReadOnlyError,
    SpecError,
    StorageError,
    TransactionError,
    UnknownFamilyError,
)
from lshdb.families import register_family
from lshdb.families.banded_lsh import Family
from lshdb.matching.decontamination import Contamination, Decontaminator, decontaminate
from lshdb.matching.duplicates import drop_duplicates
from lshdb.matching.fuzzy_join import JoinResult, join

__version__ = "0.2.0"

__all__ = [
    "Bucket",
    "Buckets",
    "ClosedError",
    "ClusterError",
    "Contamination",
    "CorruptionError",
    "Database",
    "DatabaseNotFoundError",
    "Decontaminator",
    "DiskFullError",
    "Duplicate",
    "Error",
    "ExistsError",
    "Explanation",
    "Family",
    "Fault",
    "FormatError",
    "Hit",
    "HitArrays",
    "Hits",
    "Index",
    "InvalidTypeError",
    "InvalidValueError",
    "Item",
    "JoinResult",
    "LimitError",
    "LockTimeoutError",
    "Loss",
    "MissingExtraError",
    "NotFoundError",
    "Pair",
    "ReadOnlyError",
    "Repair",
    "Shards",
    "Spec",
    "SpecError",
    "StorageError",
    "Transaction",
    "TransactionError",
    "UnknownFamilyError",
    "check",
    "compile_kernels",
    "decontaminate",
    "drop_duplicates",
    "join",
    "open",
    "open_shards",
    "register_family",
    "repair",
    "set_threads",
]
