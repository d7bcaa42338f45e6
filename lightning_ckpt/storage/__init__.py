"""Where bytes go, and how they are published."""
