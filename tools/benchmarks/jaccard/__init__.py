"""What the benchmarks of texts and sets share: the peers, the queries and the right answers."""
