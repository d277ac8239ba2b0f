"""How well a spec does on a file, with no Redis."""
