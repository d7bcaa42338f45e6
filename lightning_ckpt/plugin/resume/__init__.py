"""Makes a resumed run continue exactly as the saved run would have, or says in one warning why it cannot.

Each rank adds a *record* to the checkpoint, with the state that Lightning does not save.

- `recorder` follows the fit loop, `record` builds a record from it, and `checkpoint` encodes and reads records.
- `replay` brings the fit loop back to the recorded point. `data` does the same for the loaders, each of which has a
  tracker from `loaders`.
- `random_state`, `gradients`, `ddp`, `metrics`, `settings`, `callbacks`, `pruning` and `hooks` each capture and
  restore one kind of state. `rerun` recomputes the gradients that a record cannot hold.
- `attributes` inspects the user's objects. `change_log` tracks their scalar attributes, and `contents` tracks the
  values inside their dicts and small tensors.
- `budget` limits a record's size, `layout` adapts a record to other ranks, and `report` collects the warning.
"""
