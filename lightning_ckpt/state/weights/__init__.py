"""`load_weights`, which fills a live module from anyone's weights.

loading.py    the steps of the whole, and the reading of each weight
matching.py   finds which stored tensor belongs in which live one
unset.py      gives memory to what lies on the meta device, and first values to what no file holds
"""
