"""Live models and optimizers, to and from state dicts. It knows torch, but not Lightning.

`backend.StateBackend` is the way in. There is one backend for each way of spreading a model over ranks.
"""
