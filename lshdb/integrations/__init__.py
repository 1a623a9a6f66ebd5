"""Adapters for other frameworks. Each module needs an optional dependency."""
