"""Synthesis of training clips from stills."""
