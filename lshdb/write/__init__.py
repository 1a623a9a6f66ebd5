"""Turning one state of an index into the next: mutations, new segments and merges."""
