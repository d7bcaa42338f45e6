"""Checkpoints in an object store, reached through fsspec, where one request publishes them."""
