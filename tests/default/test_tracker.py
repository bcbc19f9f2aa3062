"""The tracker compared with the SAM 2.1 of transformers, on the published weights."""

import cv2
import numpy as np
import pytest
import torch
from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

from otvm_cli.checkpoints import load_tracker
from otvm_cli.checkpoints.hub import TRACKER
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.models.sam2.decoder import INCLUDE
from otvm_cli.models.sam2.tracker import compute_grid_size, select_candidate
from otvm_cli.optimization.transforms import optimize_model
from tests.default.scenes import load_dog_frame

SIDE = 256  # its 16 tokens do not fill the 14-token windows, so padding is tested


@pytest.fixture(scope="module")
def reference(tracker_file):
    config = Sam2VideoConfig.from_pretrained(TRACKER.repository, revision=TRACKER.revision)
    config.image_size = config.prompt_encoder_config.image_size = SIDE
    config.vision_config.backbone_feature_sizes = [[SIDE // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [SIDE // 16] * 2
    return Sam2VideoModel.from_pretrained(
        TRACKER.repository, revision=TRACKER.revision, config=config
    ).eval()


def create_frames(count):
    rgb = cv2.resize(load_dog_frame()[0], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return [torch.tensor(np.roll(rgb, 9 * i, 1)).permute(2, 0, 1)[None] for i in range(count)]


@torch.inference_mode()
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 0.03), (torch.float32, 0.03), (torch.bfloat16, 0.5)]
)
def test_tracking_from_a_click_matches_transformers(reference, dtype, tolerance):
    tracker, bank = load_tracker(), MemoryBank()
    if dtype:
        optimize_model(tracker, torch.device("cpu"), dtype)
    session = Sam2VideoInferenceSession(dtype=torch.float32)
    xy = torch.tensor([[107.0, 107.0]])
    clicks = {"point_coords": xy[None, None], "point_labels": torch.tensor([[[1]]])}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, clicks)
    session.obj_with_new_inputs = [1]
    for index, frame in enumerate(create_frames(2)):
        expected = reference(session, frame=tracker.normalize(frame / 255)).pred_masks
        features = tracker.encode_image(frame, (SIDE, SIDE))
        if index:
            detection = tracker.detect_subject(features, bank.get_entries())
        else:
            detection = select_candidate(
                tracker.decode_points(features, (xy + 0.5) / SIDE, [INCLUDE]), True
            )
            # A mask from clicks is binarized before it is memorized.
            binary = (
                torch.nn.functional.interpolate(detection.logits, SIDE, mode="bilinear").sign() * 99
            )
            bank.set_anchor(tracker.encode_memory(features, detection._replace(logits=binary)))
        assert expected.abs().mean() > 5
        assert (detection.logits - expected).abs().mean() < tolerance


@pytest.mark.parametrize(
    ("size", "grid"),
    [((1080, 1920), (320, 576)), ((1920, 1080), (576, 320)), ((8, 8000), (128, 1440))],
)
def test_grid_has_the_aspect_ratio_of_the_frame(size, grid):
    assert compute_grid_size(*size) == grid
