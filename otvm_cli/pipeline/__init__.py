"""Paths in, files out: one clip or a batch, with resuming and the report."""
