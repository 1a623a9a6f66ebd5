"""The stated limits. Input past one is refused with a `LimitError`."""

ID_BYTES = 4096
NAME_BYTES = 255
VALUE_BYTES = 64 << 20
META_BYTES = 1 << 20
META_DEPTH = 32
FILTER_CONDITIONS = 10_000
FILTER_DEPTH = 32
FILTER_OPERANDS = 1_000_000  # In all the lists of one filter.
DIM = 16_384
BITS = 65_536
SHINGLE = 64
TABLES = 1024
HASHES = 8192  # rows × tables
WEIGHT = 1e300  # So that no sum of weights overflows.
