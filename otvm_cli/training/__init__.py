"""Data synthesis, losses, recipes and the trainer."""
