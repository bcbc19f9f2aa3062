"""Synthetic weights for the published checkpoint: the same names and shapes, values from a seed.

They make no useful matte. No layer's output saturates or vanishes, so any
difference from the published computation shows in the alpha and the trimap.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

LAYOUT = Path(__file__).with_name("checkpoint-layout.json")
BINOMIAL = np.array([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
CONSTANTS = {
    "mean": [0.485, 0.456, 0.406],
    "img_mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "img_std": [0.229, 0.224, 0.225],
    "kernel": np.outer(BINOMIAL, BINOMIAL),
}
# Convolutions whose output would saturate or vanish with He initialization.
GAINS = {
    "Key.weight": 1.0,
    "KV_Q_r4.Value.weight": 0.25,
    "convFS.weight": 0.25,
    "ResMM.conv2.weight": 0.3,
    "ResFS.conv2.weight": 0.3,
    "Decoder.pred.weight": 0.5,
    "conv_up4.4.weight": 0.2,
    "refine.pred.4.weight": 0.2,
    "conv1_a.weight": 0.3,
    "conv1_h.weight": 0.2,
    "KV_M_r4.Value.weight": 0.5,
}


def create_seeded_array(name, shape):
    leaf = name.rsplit(".", 1)[-1].lower()
    if leaf in CONSTANTS:
        return np.reshape(CONSTANTS[leaf], shape).astype(np.float32)
    if leaf == "num_batches_tracked":
        return np.zeros(shape, np.int64)
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 4:
        gain = next((g for end, g in GAINS.items() if name.endswith(end)), 1.0)
        noise -= noise.mean(axis=(1, 2, 3), keepdims=True)
        values = noise * gain * np.sqrt(2 / np.prod(shape[1:]))
        if name == "NET.encoder.conv1.weight":
            values[:, 3:9] *= 0.1  # a near-tie in the hard labels must not be amplified
    elif leaf in ("weight", "running_var"):
        values = (1 + 0.1 * noise) * (0.2 if name.endswith("bn3.weight") else 1.0)
    else:
        values = 0.05 * noise
    if name.endswith(("conv_up4.4.bias", "refine.pred.4.bias")):
        values[:7] += [0.5, 1.5, 1.5, 1.5, -1.5, -1.5, -1.5]  # alpha mid-range, F different from B
    return values.astype(np.float32)


def create_seeded_checkpoint():
    layout = json.loads(LAYOUT.read_text())
    return {
        name: torch.from_numpy(create_seeded_array(name, shape)) for name, shape in layout.items()
    }
