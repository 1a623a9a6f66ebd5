"""Self-joins of an index: pairs, duplicates, clusters and conditional inserts."""
