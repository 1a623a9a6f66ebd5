"""The public classes: `Database`, `Index` and `Shards`."""
