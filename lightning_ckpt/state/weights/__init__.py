"""Implements `load_weights`, which fills a live module from weights that any program has saved.

- `loading.py` runs the steps of a load, and reads the weights
- `matching.py` finds which stored tensor belongs in which live weight
- `megatron.py` loads Megatron's models, which describe their shards themselves
- `unset.py` allocates tensors that are on the meta device, and initializes those that the file does not hold
"""
