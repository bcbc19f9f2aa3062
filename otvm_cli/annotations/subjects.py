"""Subject names: the `NAME=` prefix, and the rules that make a name a portable directory name."""

import re
import unicodedata
from collections.abc import Collection

from otvm_cli.errors import OtvmError

MAX_SUBJECTS = 16
MAX_NAME_LENGTH = 40
# Names cannot contain a dot, which rules out `.otvm` and every file in the output directory.
_OUTPUT_DIRECTORY_NAMES = frozenset({"alpha", "composite", "foreground", "replaced", "trimap"})
_WINDOWS_DEVICE_NAME = re.compile(r"aux|con|nul|prn|(com|lpt)\d")


def split_subject(text: str) -> tuple[str | None, str]:
    """Split `[NAME=]VALUE` into the validated name, or None, and the value."""
    name, separator, value = text.partition("=")
    return (check_subject_name(name), value) if separator else (None, text)


def check_subject_name(name: str) -> str:
    """Return `name` in Unicode NFC form, or raise an OtvmError if it is not a valid name."""
    name = unicodedata.normalize("NFC", name)
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise OtvmError(f"A subject name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}.")
    is_portable = all(c in "_- " or unicodedata.category(c)[0] in "LMN" for c in name)
    if not is_portable or name[0] in "- " or name[-1] == " ":
        raise OtvmError(
            f"{name!r} is not a valid subject name. Use letters, digits and underscores, with "
            "hyphens or spaces between them."
        )
    key = _fold_name(name)
    if key in _OUTPUT_DIRECTORY_NAMES or _WINDOWS_DEVICE_NAME.fullmatch(key):
        raise OtvmError(f"{name!r} is a reserved directory name. Choose another subject name.")
    return name


def check_subject_set(names: Collection[str | None]) -> None:
    """Raise an OtvmError unless the distinct `names` can share one output directory."""
    named = sorted(name for name in names if name is not None)
    if named and None in names:
        raise OtvmError(
            f"Some annotations name a subject ({', '.join(named)}) and others do not. Name the "
            f"subject of each, as in --point {named[0]}=X,Y."
        )
    if len(named) > MAX_SUBJECTS:
        raise OtvmError(f"{len(named)} subjects are named, and the limit is {MAX_SUBJECTS}.")
    names_by_key: dict[str, str] = {}
    for name in named:
        if (other := names_by_key.setdefault(_fold_name(name), name)) != name:
            raise OtvmError(
                f"The subject names {other!r} and {name!r} are one directory on a "
                "case-insensitive file system. Use one spelling, or two distinct names."
            )


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name.upper().casefold())
