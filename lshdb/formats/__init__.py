"""Readers and writers of data files.

`dataset.DatasetReader` is the entry point: `discovery` expands paths to files, `detection` selects
a `FormatReader` for each file, and `extraction` turns its rows into ids, values and metadata.

The text formats derive from `text_files.TextReader`, and the modules that need pyarrow import it
through `pyarrow_support`. `dataset_writer` copies kept records in the input's format,
`table_writer` writes new rows, and `export` defines the export format.

This module imports nothing, because commands that read no files still import `escaping`.
"""
