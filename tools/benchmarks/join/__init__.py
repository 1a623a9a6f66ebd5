"""The benchmark of `lshdb.join`."""
