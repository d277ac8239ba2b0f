"""What runs: the workers and the `tallybayes` command. Nothing here is a Python API."""
