"""Discovery and loading of training and evaluation data."""
