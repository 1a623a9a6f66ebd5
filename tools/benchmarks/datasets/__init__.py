"""`lshdb dedupe` on directories of shards, against datatrove and text-dedup."""
