"""The query pipeline and metadata filters."""
