"""Makes a resumed run the same run, or says in one warning why it is not.

- `recorder` follows the fit loop, `record` says where a rank stands, and `checkpoint` stores and reads that.
- `replay` brings the loop back there. `data` does so for the loaders, with a tracker from `loaders` for each.
- `random_state`, `gradients`, `ddp`, `metrics`, `settings`, `callbacks`, `pruning` and `hooks` each capture
  and restore one kind of state that Lightning's checkpoint lacks. `rerun` makes gradients that a record cannot hold.
- `attributes` and `contents` look into the user's objects, and `budget` limits a record's size.
- `layout` serves a resume on other ranks, and `report` collects what is not exact.
"""
