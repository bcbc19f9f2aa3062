"""Mask proposals for clicks on one frame, from the default model's tracker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from otvm_cli.annotations.types import Corners, Position
from otvm_cli.inference.transfer import upload_image
from otvm_cli.models.layers import resize
from otvm_cli.models.sam2.decoder import BOX_END, BOX_START, EXCLUDE, INCLUDE
from otvm_cli.models.sam2.tracker import Tracker, compute_grid_size

# More than for tracking: this runs once, and every later frame depends on its result.
TOKEN_COUNT = 2304
_MASK_LOGIT = 10


class Proposals(NamedTuple):
    """Proposal 0 is for an unambiguous prompt; the other three are for an ambiguous one."""

    logits: NDArray[np.float32]  # (4, h, w), covering the whole frame
    quality: NDArray[np.float32]  # (4,): each proposal's predicted IoU


class Segmenter:
    """Encodes `rgb` once. Each prediction then runs only the mask decoder."""

    @torch.inference_mode()
    def __init__(self, tracker: Tracker, rgb: NDArray) -> None:
        height, width = rgb.shape[:2]
        self._tracker, self._size = tracker, torch.tensor([width, height])
        frame = upload_image(rgb, tracker.no_memory_embedding.device)
        self._features = tracker.encode_image(frame, compute_grid_size(height, width, TOKEN_COUNT))

    @torch.inference_mode()
    def predict_proposals(
        self,
        points: Sequence[Position],
        excludes: Sequence[Position] = (),
        box: Corners | None = None,
        mask: NDArray[np.bool_] | None = None,
    ) -> Proposals:
        """Positions are in frame pixels. `mask`, of any resolution, is an estimate to correct."""
        corners = [(box[:2], BOX_START), (box[2:], BOX_END)] if box else []
        clicks = [*corners, *((p, INCLUDE) for p in points), *((p, EXCLUDE) for p in excludes)]
        positions = (torch.tensor([xy for xy, _ in clicks], dtype=torch.float32) + 0.5) / self._size
        features = self._features
        if mask is not None:
            encoder = self._tracker.prompt_encoder
            image = torch.from_numpy(mask.astype(np.float32))[None, None]
            image = resize(image, (features.fine.shape[1], features.fine.shape[2]), antialias=True)
            logits = ((2 * image - 1) * _MASK_LOGIT).permute(0, 2, 3, 1).to(features.coarse)
            # `decode_points` adds the embedding that stands for no mask.
            embedding = encoder.mask_embed(logits) - encoder.no_mask_embed
            features = features._replace(coarse=features.coarse + embedding)
        output = self._tracker.decode_points(features, positions, [label for _, label in clicks])
        return Proposals(output.logits[0].cpu().numpy(), output.quality[0].cpu().numpy())
