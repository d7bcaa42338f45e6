"""`load_weights`, which fills a live module from anyone's weights.

- `loading.py` has the steps of the whole, and the reading of each weight
- `matching.py` finds which stored tensor belongs in which live one
- `megatron.py` does the same for Megatron's models, which describe their own shards
- `unset.py` gives memory to what lies on the meta device, and first values to what no file holds
"""
