"""Self-contained HTML reports on duplicates, joins and decontamination."""
