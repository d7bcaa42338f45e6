"""Rank-local state: what a rank holds that is neither rank 0's nor a shard of a distributed tensor.

A checkpoint is rank 0's state. Before a save, the other ranks compare theirs with it. A rank that finds a tensor of its
own stores an *overlay*: the sections of its state that differ, with references in place of the tensors that are equal.
A *section* is the value at one of the state's root keys, or the state of one callback or of one optimizer.

    sections.py       cuts a state into sections, and walks them
    fingerprints.py   gives each tensor a number that stands for its values
    survey.py         describes one section by those numbers
    comparison.py     exchanges those descriptions, and finds the sections that differ
    differences.py    decides which tensors of such a section are a rank's own
    overlay.py        builds an overlay, and lays it over rank 0's state again
    saving.py         puts the overlays into a save
    loading.py        gets them out of a checkpoint
    stages.py         joins what the ranks held under different keys, for a load on another layout
"""
