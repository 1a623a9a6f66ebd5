"""Blocks in LMDB, and the columns, segments and catalog made of them; see docs/file-format.md."""
