"""The local page of `otvm ui`."""
