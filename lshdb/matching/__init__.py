"""One-call jobs on lists and data frames: fuzzy joins, deduplication and decontamination."""
