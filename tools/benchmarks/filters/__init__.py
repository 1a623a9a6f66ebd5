"""The benchmark of metadata filters against LanceDB, Chroma and zvec."""
