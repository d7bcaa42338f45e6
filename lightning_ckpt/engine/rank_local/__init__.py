"""Rank-local state: what a rank holds that is neither rank 0's nor a shard of a distributed tensor.

A checkpoint is rank 0's state. Before a save, the other ranks compare their states with it. A rank that finds a
rank-local tensor stores an *overlay*: the sections of its state that differ, with references in place of the tensors
that are equal. A *section* is the value at a root key of the state, or the state of a single callback or optimizer.

    sections.py       cuts a state into sections, and walks them
    fingerprints.py   computes a checksum (a fingerprint) of a tensor's values
    survey.py         describes a section by the fingerprints of its tensors
    comparison.py     exchanges those descriptions, and finds the sections that differ
    differences.py    decides which tensors of such a section are rank-local
    overlay.py        builds an overlay, and lays it over rank 0's state again
    saving.py         puts the overlays into a save
    loading.py        gets them out of a checkpoint
    stages.py         joins what the ranks held under different keys, for a load on another layout
"""
