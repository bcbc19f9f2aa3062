"""Converts the tensors of `facebook/sam2.1-hiera-tiny` to a `Tracker` state dict."""

import torch
from torch import Tensor

from otvm_cli.models.key_renaming import rename_key

_RENAMES = (
    (r"^vision_encoder\.(backbone\.)?", "encoder."),
    (r"patch_embed\.projection", "patch_embed"),
    (r"neck\.convs", "neck"),
    (r"mask_downsampler\.layers", "shrink"),
    (r"mask_downsampler\.", ""),
    (r"memory_fuser\.layers", "fuse"),
    (r"transformer\.", ""),
    (r"mask_embed\.conv3", "mask_embed.2"),
    (r"mask_embed\.(conv|layer_norm)1", r"mask_embed.0.\1"),
    (r"mask_embed\.(conv|layer_norm)2", r"mask_embed.1.\1"),
    (r"^(prompt_encoder\.\w+_embed)\.weight", r"\1"),
    (r"shared_embedding\.positional_embedding", "frequencies"),
    (r"^temporal_positional_encoding_projection_layer", "pointer_age"),
)


def convert_checkpoint(published: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename keys, convert 1x1 convolutions to linear layers, and merge consecutive ones."""
    tensors = {}
    for name, tensor in published.items():
        is_pointwise = tensor.shape[2:] == (1, 1)
        tensors[rename_key(name, _RENAMES)] = tensor.flatten(1) if is_pointwise else tensor
    for neck, projection in (("encoder.neck.3", "conv_s0"), ("encoder.neck.2", "conv_s1")):
        weight, bias = (tensors.pop(f"mask_decoder.{projection}.{x}") for x in ("weight", "bias"))
        tensors[f"{neck}.weight"] = weight @ tensors[f"{neck}.weight"]
        tensors[f"{neck}.bias"] = weight @ tensors[f"{neck}.bias"] + bias
    outputs = ("obj_score_token", "iou_token", "mask_tokens")
    tokens = [tensors.pop(f"mask_decoder.{name}.weight") for name in outputs]
    tensors["mask_decoder.output_tokens"] = torch.cat(tokens)
    del tensors["no_memory_positional_encoding"]  # never read
    del tensors["shared_image_embedding.positional_embedding"]  # duplicates the prompt encoder's
    return tensors
