"""Select the color and alpha channels among the parts and layers of an image file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from otvm_cli.errors import OtvmError

COLOR_CHANNEL_NAMES = (("r", "g", "b"), ("red", "green", "blue"), ("y",))
ALPHA_CHANNEL_NAMES = ("a", "alpha")
# The names that renderers give to the final image, in lower case.
BEAUTY_LAYER_NAMES = ("rgba", "rgb", "beauty", "combined", "image", "c")
MAX_LISTED_LAYERS = 12


@dataclass(frozen=True)
class Layer:
    name: str  # empty for unprefixed channels of an unnamed part
    part_index: int
    color_indices: tuple[int, ...]  # three channels, or one for gray
    alpha_index: int | None
    is_default: bool = False  # its channels have no layer prefix and are named as colors


def select_layer(
    path: Path, parts: Sequence[tuple[str, Sequence[str]]], requested_name: str | None
) -> Layer:
    """Return the layer `requested_name`, or the only one that can be the file's image.

    `parts` holds the name and the channel names of each part.
    """
    layers = [
        layer for part_index, part in enumerate(parts) for layer in _list_layers(part_index, *part)
    ]
    if requested_name is not None:
        channels = [
            Layer(name, part_index, (index,), None)
            for part_index, (_, channel_names) in enumerate(parts)
            for index, name in enumerate(channel_names)
        ]
        for layer in layers + channels:
            if requested_name in (layer.name, layer.is_default and not layer.name and "rgba"):
                return layer
        raise OtvmError(f"{path.name} has no layer {requested_name!r}. {_format_names(layers)}")
    candidates = [layer for layer in layers if len(layer.color_indices) == 3]
    if not candidates or (layers[0].is_default and layers[0].part_index == 0):
        candidates = layers
    if candidates and candidates[0].is_default and candidates[0].part_index == 0:
        return candidates[0]
    beauty_layers = [
        layer
        for layer in candidates
        if not layer.name or layer.name.rpartition(".")[2].lower() in BEAUTY_LAYER_NAMES
    ]
    for matches in (candidates, beauty_layers):
        if len(matches) == 1:
            return matches[0]
    raise OtvmError(
        f"{path.name} has no default RGB layer: select one with --layer. {_format_names(layers)}"
    )


def _list_layers(part_index: int, part_name: str, channel_names: Sequence[str]) -> list[Layer]:
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for index, channel_name in enumerate(channel_names):
        prefix, _, suffix = channel_name.rpartition(".")
        groups[prefix][suffix.lower()] = index
    layers = []
    for prefix, indices in groups.items():
        name = prefix or part_name
        alpha_index = next((indices[key] for key in ALPHA_CHANNEL_NAMES if key in indices), None)
        keys = next((keys for keys in COLOR_CHANNEL_NAMES if set(keys) <= set(indices)), None)
        if keys and "x" not in indices:  # X, Y and Z are a vector, not luminance
            color_indices = tuple(indices[key] for key in keys)
            layers.append(Layer(name, part_index, color_indices, alpha_index, not prefix))
        elif len(indices) == 1 or alpha_index is not None:
            index = next(iter(indices.values())) if alpha_index is None else alpha_index
            layers.append(Layer(name or channel_names[index], part_index, (index,), None))
    return layers


def _format_names(layers: Sequence[Layer]) -> str:
    names = [repr(layer.name or "rgba") for layer in layers[:MAX_LISTED_LAYERS]]
    if not names:
        return "It has no RGB or one-channel layer; --layer also takes a channel name."
    return f"Its layers are {', '.join(names)}{', ...' * (len(layers) > MAX_LISTED_LAYERS)}."
