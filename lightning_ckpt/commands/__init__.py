"""The command line. It never imports Lightning."""
