"""Gets state dicts out of live models and optimizers, and back into them. It uses torch, but not Lightning.

`backend.StateBackend` is the entry point. There is a backend for every way of spreading a model over ranks.
"""
