"""Renames the keys of published checkpoints."""

import re
from collections.abc import Iterable


def rename_key(key: str, renames: Iterable[tuple[str, str]]) -> str:
    """Apply each (pattern, replacement) in order, to the result of those before it."""
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key
