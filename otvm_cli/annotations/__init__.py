"""Trimaps, clicks and strokes: their parsing, frames, subjects and morphology. No torch."""

from otvm_cli.annotations.decoding import Trimap, decode_trimap
from otvm_cli.annotations.morphology import add_unknown_band, remove_small_components

__all__ = ["Trimap", "add_unknown_band", "decode_trimap", "remove_small_components"]
