"""The settings that change during a session, their file, and the previews that apply them."""

import threading
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.config import Controls, Settings
from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.cutouts import CutoutBuilder, open_masks
from otvm_cli.pipeline.frame_cache import SequentialReader
from otvm_cli.pipeline.job import has_composite, select_frame_range, validate_settings
from otvm_cli.pipeline.matte_cache import CachedMatte, FrameMattes
from otvm_cli.storage import write_json

_CONTROL_FIELDS = tuple(field.name for field in fields(Controls))
_EDITABLE_FIELDS = ("exports", "background", "start", "end", *_CONTROL_FIELDS)


def get_editable_values(settings: Settings) -> dict[str, Any]:
    values = asdict(settings) | asdict(settings.controls or Controls())
    return {name: values[name] for name in _EDITABLE_FIELDS}


class SessionSettings:
    """Validated, immutable and thread-safe. The background is kept with no composite export."""

    def __init__(self, source: media.Source, settings: Settings) -> None:
        self._source, self._given_values = source, get_editable_values(settings)
        self.frame_range = select_frame_range(source, settings.start, settings.end)
        self.exports = [str(export) for export in media.parse_exports(settings.exports, source)]
        self.settings = replace(
            validate_settings(replace(settings, exports=())), exports=self.exports
        )
        self.controls = self.settings.controls or Controls()
        masks = open_masks(self.controls, source, self.frame_range)
        self._builder, self._builder_lock = CutoutBuilder(self.controls, masks), threading.Lock()
        name = self.settings.background
        background = media.open_background(None if name is None else str(name))
        self.background_description = background.description
        self._background_reader = SequentialReader(
            lambda index: background.generate_images(source, range(index, len(source)))
        )

    @property
    def run_settings(self) -> Settings:
        """The settings for `matte`, which rejects a background that no export uses."""
        background = self.settings.background if has_composite(self.exports) else None
        return replace(self.settings, background=background, controls=self.controls)

    def replace_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values`, which have the keys of `get_editable_values`."""
        merged = get_editable_values(self.settings) | dict(values)
        controls = Controls(**{name: merged.pop(name) for name in _CONTROL_FIELDS})
        return type(self)(self._source, replace(self.settings, controls=controls, **merged))

    def restore_values(self, values: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """Apply saved `values` to the fields that are unset. Return a note for each invalid one."""
        defaults, restored, notes = get_editable_values(Settings()), self, []
        for name, given_value in self._given_values.items():
            if name in values and given_value == defaults[name]:
                try:
                    restored = restored.replace_values({name: values[name]})
                except OtvmError as error:
                    notes.append(f"The saved {name} setting is not applied. {error}")
        return restored, notes

    def save_values(self, path: Path) -> None:
        write_json(path, get_editable_values(self.settings))

    def build_cutouts(
        self, frame: media.Frame, mattes: Mapping[str | None, CachedMatte], with_trimap: bool
    ) -> dict[str | None, media.Cutout]:
        if not mattes:
            return {}
        with self._builder_lock:
            return self._builder.build(frame, FrameMattes.from_independent(mattes), with_trimap)

    def compute_composite(self, cutout: media.Cutout) -> NDArray:
        create_image = self._background_reader.read_item(cutout.frame.index)
        return cutout.composite_over(create_image(cutout))
