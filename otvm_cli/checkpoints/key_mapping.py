"""Mapping from the keys of the authors' checkpoint to the paper model's state dict."""

import re

from otvm_cli.models.key_renaming import rename_key
from otvm_cli.models.resnet import map_block_key

# Buffers that the authors store, and that are constants here.
_CONSTANT = re.compile(r"(^|\.)(IMG_MEAN|IMG_STD|mean|std|LAPLOSS\.KERNEL|LOSS\.weight)$")

_RENAMES = [
    (r"^trimap\.model\.", "propagation."),
    (r"Encoder_M\.conv1\.", "memory_encoder.stem.image."),
    (r"Encoder_M\.conv1_m\.", "memory_encoder.stem.unknown."),
    (r"Encoder_M\.conv1_o\.", "memory_encoder.stem.foreground."),
    (r"Encoder_M\.conv1_a\.", "memory_encoder.stem.alpha."),
    (r"Encoder_M\.conv1_h\.", "memory_encoder.stem.hidden."),
    (r"Encoder_M\.", "memory_encoder."),
    (r"Encoder_Q\.", "query_encoder."),
    (r"\.res2\.", ".layer1."),
    (r"\.res3\.", ".layer2."),
    (r"\.res4\.", ".layer3."),
    (r"KV_M_r4\.Key", "memory_key"),
    (r"KV_M_r4\.Value", "memory_value"),
    (r"KV_Q_r4\.Key", "query_key"),
    (r"KV_Q_r4\.Value", "query_value"),
    (r"Decoder\.RF3\.", "decoder.to_eighth."),
    (r"Decoder\.RF2\.", "decoder.to_quarter."),
    (r"Decoder\.convFM\.", "decoder.entry."),
    (r"Decoder\.pred\.", "decoder.logits."),
    (r"Decoder\.", "decoder."),
    (r"convFS\.", "skip."),
    (r"ResFS\.", "skip_block."),
    (r"ResMM\.", "block."),
    (r"block\.conv1\.", "block.first."),
    (r"block\.conv2\.", "block.second."),
    (r"^NET\.encoder\.", "alpha.encoder."),
    (r"encoder\.conv1\.", "encoder.stem.conv."),
    (r"encoder\.bn1\.", "encoder.stem.norm."),
    (r"^NET\.decoder\.ppm\.(\d)\.1\.", r"alpha.pyramid.branches.\1.conv."),
    (r"^NET\.decoder\.ppm\.(\d)\.2\.", r"alpha.pyramid.branches.\1.norm."),
    (r"^NET\.decoder\.conv_up1\.0\.", "alpha.pyramid.merge.conv."),
    (r"^NET\.decoder\.conv_up1\.1\.", "alpha.pyramid.merge.norm."),
    (r"^NET\.decoder\.conv_up1\.3\.", "alpha.eighth.conv."),
    (r"^NET\.decoder\.conv_up1\.4\.", "alpha.eighth.norm."),
    (r"^NET\.decoder\.conv_up2\.", "alpha.to_quarter.merge."),
    (r"^NET\.decoder\.conv_up3\.", "alpha.to_half.merge."),
    (r"^NET\.decoder\.conv_up4\.", "alpha.head."),
    (r"^NET\.refine\.conv1\.", "refinement.merge."),
    (r"^NET\.refine\.pred\.", "refinement.head."),
    (r"^NET\.refine\.", "refinement."),
    (r"merge\.0\.", "merge.conv."),
    (r"merge\.1\.", "merge.norm."),
    (r"head\.0\.", "head.first."),
    (r"head\.2\.", "head.second."),
    (r"head\.4\.", "head.last."),
]


def map_authors_key(key: str) -> str | None:
    """Return the state dict key for the authors' `key`, or None if it names a constant."""
    if _CONSTANT.search(key):
        return None
    key = key.removeprefix("module.")  # added by DataParallel
    return map_block_key(rename_key(key, _RENAMES))
