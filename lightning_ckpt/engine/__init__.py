"""Split, plan, snapshot, write and commit; and restore."""
