"""The in-memory layouts that Python code and kernels share.

Every kernel depends on this module, so any edit to it invalidates all compiled kernels.
"""

# A column pointer is the address of an int64 array that starts with these fields. Three arrays
# follow: each block's first row (then the row count), its address (0 until resolved) and its size.
COLUMN_ROWS, COLUMN_WIDTH, COLUMN_BLOCKS, COLUMN_SLOPE, COLUMN_RESOLVER, COLUMN_ROW_OFFSETS = range(
    6
)

# The fields of a reader's segment table, which has one row for each segment: its row count, the
# global row of its first row, the address of its bitmap of excluded rows (or 0), the address of its
# patch list (or 0), and pointers to its core columns. A patch list has two column pointers for each
# header patch, newest first: to its row numbers and to its headers. It ends with 0.
ROWS, BASE_ROW, EXCLUDED, PATCHES, HEADERS, VALUES, IDS, POSTINGS = range(8)
# The stored names of the core columns, in the same order.
HEADER_COLUMN = "labels"
CORE_COLUMNS = (HEADER_COLUMN, "values", "ids", "postings")

# Set in the end offset of a variable-length record if the record is compressed.
COMPRESSED = 1 << 31

# An FSST symbol table is one uint64 for each code, then one byte for each code: its length minus 1.
# The last code is the escape that precedes a literal byte.
SYMBOL_COUNT = 256
SYMBOL_TABLE_BYTES = 9 * SYMBOL_COUNT
ESCAPE_CODE = SYMBOL_COUNT - 1

# A posting is the little-endian uint64 `key << POSTING_ROW_BITS | row`.
POSTING_BYTES = 8
POSTING_ROW_BITS = 32

# Each tuple names the elements of a search's counter array. Every search fills in the first five.
COUNTERS = ("buckets", "candidates", "reranked", "reranked_bytes", "postings")
BUCKETS, CANDIDATES, RERANKED, RERANKED_BYTES, POSTINGS_READ = range(len(COUNTERS))

HAMMING_COUNTERS = (*COUNTERS, "scanned_bytes", "streamed_bytes", "sketched")
SCANNED_BYTES, STREAMED_BYTES, SKETCHED = range(len(COUNTERS), len(HAMMING_COUNTERS))

VECTOR_COUNTERS = (*COUNTERS, "passes", "products")
PASSES, PRODUCTS = range(len(COUNTERS), len(VECTOR_COUNTERS))

RANDOM_PROJECTION_COUNTERS = (
    *VECTOR_COUNTERS,
    *("hashes", "sketch_bits", "sketch_hits", "fetched_bytes"),
)
HASHES, SKETCH_BITS, SKETCH_HITS, FETCHED_BYTES = range(
    len(VECTOR_COUNTERS), len(RANDOM_PROJECTION_COUNTERS)
)

IVF_COUNTERS = (*VECTOR_COUNTERS, "code_bytes")
CODE_BYTES = len(VECTOR_COUNTERS)

# An item's status in keep-first deduplication. KEPT and DROPPED are also the bytes of a bool
# array that means "dropped".
KEPT, DROPPED, UNDECIDED = range(3)
