"""Faster equivalents of the paper model's layers."""
