"""The byte layout of the metadata columns, as docs/file-format/metadata-columns.md describes it.

A term is `path, FIELD_END, tag, key`. Terms of one path and tag sort as their values do.
"""

# Neither byte occurs in UTF-8, so neither can be part of a metadata key.
FIELD_END, PATH_SEPARATOR = 0xFE, 0xFF

# Tags whose key identifies the value.
NULL, BOOLEAN, NUMBER, STRING, BYTES = range(5)
# Tags whose key is a short hash of the value.
LONG_STRING, LONG_BYTES = 5, 6
# Tags with no key. The elements of a LONG_LIST have no terms.
NAN, MAP, LIST, LONG_LIST = range(7, 11)
# A msgpack extension has the tag `EXTENSION + code`.
EXTENSION = 0x10
# Set in the tag of a list element.
ELEMENT = 0x80

MAX_PATH_BYTES = 128
MAX_STRING_BYTES = 128
MAX_LIST_ELEMENTS = 256
# A posting is a uint16 row number, relative to the first row of its stripe.
MAX_STRIPE_ROWS = 1 << 16

# A record of `meta_terms` is the uint32 index of its first posting in the stripe, then the term.
POSTING_INDEX_BYTES = 4
# The int64 fields of a record of `meta_stripes`.
STRIPE_FIELDS = 5
START_ROW, START_TERM, TERM_COUNT, START_POSTING, POSTING_COUNT = range(STRIPE_FIELDS)

COLUMNS = ("meta_stripes", "meta_terms", "meta_rows")
