"""Users' files: reading them as rows, and writing the rows back with their answers."""
