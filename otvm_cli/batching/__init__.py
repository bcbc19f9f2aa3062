"""Discovery of the clips in a directory, and their execution on devices or a cluster."""
