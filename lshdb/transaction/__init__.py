"""Connections, and the read and write transactions that they open."""
