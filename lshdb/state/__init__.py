"""One index, and one database, at one commit."""
