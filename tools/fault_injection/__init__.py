"""Fault-injection trials: kills, power loss, corruption, signals and a soak test.

See docs/durability.md. `kills` and `page-parser` run on every system, `power-loss` needs Linux, and
the others need POSIX.
"""
