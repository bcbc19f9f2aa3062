"""Transfers images between NumPy arrays and a device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_image(image: NDArray, device: torch.device) -> Tensor:
    """Return (H, W, C) as (1, C, H, W), channels-last. On the CPU this shares the memory."""
    tensor = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None]
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda").permute(0, 3, 1, 2)


def download_images(*images: Tensor) -> list[NDArray]:
    """Return (1, C, H, W) tensors as (H, W, C) arrays. On CUDA this synchronizes only once."""
    on_cuda = images[0].is_cuda
    copies = [x[0].permute(1, 2, 0).contiguous().to("cpu", non_blocking=on_cuda) for x in images]
    if on_cuda:
        torch.cuda.current_stream(images[0].device).synchronize()
    return [copy.numpy() for copy in copies]
