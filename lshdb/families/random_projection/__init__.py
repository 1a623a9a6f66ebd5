"""The families "simhash" and "pstable", which both hash Gaussian projections of a vector."""
