"""Users' files: reading them as rows, inferring a spec from them, and writing answers beside."""
