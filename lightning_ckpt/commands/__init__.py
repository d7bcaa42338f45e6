"""The `lightning-ckpt` command line. It runs in a single process, and never imports Lightning.

Each subcommand is a module of that name, with a `run` function that returns a `Report`.
"""
