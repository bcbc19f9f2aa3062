"""The default model's stages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.alpha_network import AlphaNetwork
from otvm_cli.models.default.band_expansion import expand_unknown_band, recover_mask
from otvm_cli.models.default.color import LayerColors
from otvm_cli.models.default.components import remove_isolated_components
from otvm_cli.models.default.contamination import remove_contaminated_foreground
from otvm_cli.models.default.flow import compute_optical_flow, warp_image
from otvm_cli.models.default.frame_skipping import (
    TRACK_KEYS,
    Track,
    is_tracking_scheduled,
    measure_skip_motion,
)
from otvm_cli.models.default.geometry import BoundingBox, compute_bounds, pad_to_tiles
from otvm_cli.models.default.histograms import compute_histogram_features
from otvm_cli.models.default.memory import (
    LATEST_ONLY_KEYS,
    BlockMemoryEncoder,
    PreviousFrame,
    WarpedMemory,
    compute_clean_plate,
    warp_memory,
)
from otvm_cli.models.default.outputs import (
    AlphaPrediction,
    FrameFeatures,
    FramePyramid,
    Guidance,
    RefinedBlocks,
    RefinedMatte,
    TrimapEstimate,
    get_unknown_mask,
)
from otvm_cli.models.default.refinement import BlockRefiner, TileRefiner, logit_to_alpha
from otvm_cli.models.default.regions import (
    GRID_STEP,
    MARGIN,
    Region,
    apply_to_regions,
    split_regions,
)
from otvm_cli.models.default.roi_tracking import (
    TRACKER_KEYS,
    RoiFeatures,
    RoiTracker,
    get_decoder_inputs,
)
from otvm_cli.models.default.temporal_filter import detect_static_blocks
from otvm_cli.models.default.tiles import count_candidate_tiles, refine_tiles, round_tile_capacity
from otvm_cli.models.default.trimap_decoder import (
    TrimapDecoder,
    classify_known_blocks,
    compute_class_probabilities,
)
from otvm_cli.models.interface import (
    BACKGROUND,
    FOREGROUND,
    UNKNOWN,
    FrameCache,
    Matte,
    MattingModel,
    Memory,
    MemoryEntry,
    StepOutput,
    TestTimeView,
    TrimapInput,
)
from otvm_cli.models.layers import graph_capturable, resize, to_unit_range
from otvm_cli.models.sam2.tracker import Tracker

DefaultStepOutput = StepOutput[FrameFeatures, TrimapEstimate, AlphaPrediction, RefinedMatte]

LARGE_FRAME_PIXELS = 2560 * 1440  # above this, the block size is 8
TEST_TIME_VIEWS = (
    TestTimeView(1, (3,)),
    TestTimeView(1, (2,)),
    TestTimeView(1.4, (3,)),
    TestTimeView(2),
    TestTimeView(0.7),
)


class DefaultModel(MattingModel[FrameFeatures, TrimapEstimate, AlphaPrediction, RefinedMatte]):
    """With `tracker=None`, the model can only matte frames that have a trimap."""

    family = "default"
    requires_float32 = False
    latest_only_keys = LATEST_ONLY_KEYS | frozenset(TRACK_KEYS)

    def __init__(self, tracker: Tracker | None) -> None:
        super().__init__()
        self.tracker = tracker
        self.trimap_decoder = TrimapDecoder()
        self.context = AlphaNetwork()
        self.cell_refiner = BlockRefiner()
        self.tile_refiner = TileRefiner()
        self.memory_encoder = BlockMemoryEncoder()

    def get_block_size(self, height: int, width: int) -> int:
        return 8 if height * width > LARGE_FRAME_PIXELS else 4

    def encode_frame(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> FrameFeatures:
        pyramid = self._get_pyramid(frame, cache)
        previous = entries[-1].memory if entries else None
        if self.tracker is None:
            return FrameFeatures(pyramid, cache, previous, None, None)
        roi_tracker = RoiTracker.create(
            self.tracker, pyramid.frame, pyramid.block_size, entries, cache, self.static_shapes
        )
        skip_motion = self._measure_skip_motion(pyramid, entries, cache)
        should_track = entries and skip_motion is None
        roi = roi_tracker.detect_in_last_window(entries) if should_track else None
        if roi is not None and not self.static_shapes:  # a retry synchronizes with the host
            track = Track.from_memory(entries[-1].memory)
            confidence = 1.0 if track is None else float(track.confidence.min())
            roi = roi_tracker.retry_detection(roi, entries, confidence)
        return FrameFeatures(pyramid, cache, previous, roi_tracker, roi, skip_motion)

    def should_prefetch(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> bool:
        return self._measure_skip_motion(self._get_pyramid(frame, cache), entries, cache) is None

    def _measure_skip_motion(
        self, pyramid: FramePyramid, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> Tensor | None:
        """With static shapes the tracker is never skipped, because the decision synchronizes."""
        if self.static_shapes or not entries or is_tracking_scheduled(entries[0].age):
            return None
        if (track := Track.from_memory(entries[-1].memory)) is None:
            return None
        flow = self._get_flow(pyramid, track.frame, track.color, cache)
        return cache.get_or_compute(
            ("motion", track.maps), lambda: measure_skip_motion(track, pyramid.blocks, flow)
        )

    def _get_pyramid(self, frame: Tensor, cache: FrameCache) -> FramePyramid:
        return cache.get_or_compute("pyramid", lambda: self._create_pyramid(frame))

    def _get_flow(
        self, pyramid: FramePyramid, previous_frame: Tensor, color: Tensor, cache: FrameCache
    ) -> Tensor:
        """Return the flow to `previous_frame`, whose blocks are `color`."""
        return cache.get_or_compute(
            ("flow", previous_frame), lambda: self._compute_flow(pyramid.blocks, color)
        )

    @graph_capturable
    def _compute_flow(self, image: Tensor, previous: Tensor) -> Tensor:
        return compute_optical_flow(image, previous, self.static_shapes)

    @graph_capturable
    def _create_pyramid(self, frame: Tensor) -> FramePyramid:
        size = frame.shape[2], frame.shape[3]
        block_size, padded = self.get_block_size(*size), pad_to_tiles(frame)
        factor = block_size // 2
        reduced = resize(padded, (padded.shape[2] // factor, padded.shape[3] // factor), factor > 2)
        blocks = functional.avg_pool2d(to_unit_range(reduced), 2).contiguous()
        return FramePyramid(size, block_size, padded, reduced, blocks)

    def apply_annotation(self, features: FrameFeatures, annotation: TrimapInput) -> TrimapEstimate:
        labels, block_size = pad_to_tiles(annotation.labels), features.pyramid.block_size
        known = _compute_known_fractions(labels, block_size)
        confidence = known.new_ones(len(known))
        if not annotation.from_mask:
            guidance = Guidance(known, torch.zeros_like(known[:, :1]), labels)
            return TrimapEstimate(guidance, confidence)
        # A mask omits hair. Propagating the frame from itself finds it, as on later frames.
        mask, roi_tracker = recover_mask(known), features.roi_tracker
        assert roi_tracker is not None, "a mask requires the tracker"
        window = roi_tracker.fit_window(known[:, :1] < 1)
        anchor = MemoryEntry(1, roi_tracker.encode_anchor_memory(mask, window))
        roi = roi_tracker.detect_in_window(window, [anchor])
        logits = self.trimap_decoder(get_decoder_inputs(roi.features, roi.detection), None)
        labels = expand_unknown_band(labels, known, mask, logits, window)
        known = _compute_known_fractions(labels, block_size)
        return TrimapEstimate(Guidance(known, roi.mask_score / 2, labels), confidence, mask)

    def propagate_trimap(
        self, features: FrameFeatures, entries: Sequence[MemoryEntry]
    ) -> TrimapEstimate:
        if features.skip_motion is not None:
            return self._warp_trimap(features, entries[-1].memory, features.skip_motion)
        roi_tracker, roi = features.roi_tracker, features.roi
        assert roi_tracker is not None and roi is not None, "propagation requires the tracker"
        # The trimap is decoded before the detection is confirmed, so that one host
        # synchronization reads both the subject's box and the tile count.
        trimap, statistics = self._estimate_trimap(features, roi)
        *bounds, tile_count = statistics.tolist()
        confirmed = roi_tracker.confirm_detection(roi, BoundingBox.from_bounds(bounds), entries)
        if confirmed.detection is not roi.detection:
            trimap, statistics = self._estimate_trimap(features, confirmed)
            tile_count = int(statistics[-1])
        capacity = round_tile_capacity(tile_count) if self.static_shapes else None
        return trimap._replace(roi=confirmed, tile_capacity=capacity)

    def _estimate_trimap(
        self, features: FrameFeatures, roi: RoiFeatures
    ) -> tuple[TrimapEstimate, Tensor]:
        """Return the trimap, and a tensor of the subject's bounds and the maximum tile count."""
        warped = self.warp_previous_frame(features, roi.mask_score)
        inputs = get_decoder_inputs(roi.features, roi.detection)
        _, probabilities = self.decode_trimap(inputs, roi.window, warped, roi.mask_score)
        maps, pyramid = torch.cat([roi.mask_score, probabilities], 1), features.pyramid
        previous = _get_previous_frame(features)
        guidance, statistics = self._create_guidance(
            pyramid.blocks, pyramid.block_size, previous, maps
        )
        track = Track(maps, roi.confidence, torch.zeros(()), pyramid.blocks, pyramid.frame)
        guidance = guidance._replace(warped=warped)
        return TrimapEstimate(guidance, track.confidence, track=track), statistics

    def _warp_trimap(
        self, features: FrameFeatures, latest: Memory, motion: Tensor
    ) -> TrimapEstimate:
        """Propagate without the tracker, by moving its last output with the subject."""
        pyramid, track = features.pyramid, Track.from_memory(latest)
        assert track is not None
        flow = self._get_flow(pyramid, track.frame, track.color, features.cache)
        warped = self.warp_previous_frame(features, warp_image(track.maps[:, :1], flow))
        maps = warp_image(track.maps, warped.flow if warped else flow)
        previous = _get_previous_frame(features)
        guidance, _ = self._create_guidance(pyramid.blocks, pyramid.block_size, previous, maps)
        track = Track(maps, track.confidence, motion, pyramid.blocks, pyramid.frame)
        return TrimapEstimate(guidance._replace(warped=warped), track.confidence, track=track)

    def warp_previous_frame(
        self, features: FrameFeatures, mask_score: Tensor
    ) -> WarpedMemory | None:
        """Align the previous frame's results with this frame, if there is a previous frame."""
        if (previous := _get_previous_frame(features)) is None:
            return None
        pyramid = features.pyramid
        flow = self._get_flow(pyramid, previous.frame, previous.color, features.cache)
        return self._warp_memory(pyramid.blocks, previous.blocks, previous.plate, flow, mask_score)

    @graph_capturable
    def _warp_memory(
        self, image: Tensor, stored: Tensor, plate: Tensor, flow: Tensor, mask_score: Tensor
    ) -> WarpedMemory:
        return warp_memory(image, stored, plate, flow, (mask_score > 0).float())

    def decode_trimap(
        self, inputs: Memory, window: BoundingBox, warped: WarpedMemory | None, mask_score: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the trimap logits over `window`, and the class probabilities of the frame."""
        memory = warped and resize(window.crop(warped.features), inputs["logits"].shape[2:])
        logits = self.trimap_decoder(inputs, memory)
        probabilities = compute_class_probabilities(logits.detach(), inputs["logits"], window.size)
        background = torch.cat([torch.ones_like(mask_score), torch.zeros_like(mask_score)], 1)
        return logits, window.paste(probabilities, background)

    @graph_capturable
    def _create_guidance(
        self, image: Tensor, block_size: int, previous: PreviousFrame | None, maps: Tensor
    ) -> tuple[Guidance, Tensor]:
        """Convert `Track.maps`. Also return the subject's bounds and the maximum tile count."""
        mask_score = maps[:, :1].contiguous()
        known = classify_known_blocks(maps[:, 1:])
        known = remove_contaminated_foreground(image, known, maps[:, 2:])
        guidance = Guidance(known, mask_score, is_tracked=True)
        if previous is not None:
            guidance = detect_static_blocks(image, previous, guidance)
        tile_count = count_candidate_tiles(guidance, previous, block_size)
        return guidance, torch.cat([compute_bounds(mask_score > 0), tile_count[None]])

    def predict_alpha(self, features: FrameFeatures, trimap: TrimapEstimate) -> AlphaPrediction:
        if trimap.tile_capacity is not None:
            return self._predict_static(features.pyramid, trimap.guidance)
        is_unknown = get_unknown_mask(trimap.guidance.known)
        box = BoundingBox.from_mask(is_unknown) or BoundingBox(0, 0, 1, 1)
        box = box.expand(MARGIN, GRID_STEP, is_unknown.shape[2:])
        # An annotated frame keeps all of its context, because every later frame depends on it.
        regions = split_regions(box.crop(is_unknown)) if trimap.guidance.is_tracked else None
        return self.predict_in_box(features.pyramid, trimap.guidance, box, regions)

    @graph_capturable
    def _predict_static(self, pyramid: FramePyramid, guidance: Guidance) -> AlphaPrediction:
        return self.predict_in_box(
            pyramid, guidance, BoundingBox.from_tensor(pyramid.blocks), is_static=True
        )

    def predict_in_box(
        self,
        pyramid: FramePyramid,
        guidance: Guidance,
        box: BoundingBox,
        regions: list[Region] | None = None,
        is_static: bool = False,
    ) -> AlphaPrediction:
        image, known, mask_score = map(
            box.crop, (pyramid.blocks, guidance.known, guidance.mask_score)
        )
        colors = LayerColors.estimate(image, known[:, :1], known[:, 1:])
        prior = (colors.proximity * 8).softmax(1)[:, 1:]
        inputs = [known * 2 - 1, mask_score * 2, prior * 2 - 1, colors.proximity * 2 - 1]
        inputs.append(colors.compute_features(image, prior))
        inputs.append(compute_histogram_features(image, known, is_static))
        reduced = box.scale(2).crop(pyramid.reduced)
        memory = box.crop(guidance.warped.features) if guidance.warped else None

        def run_network(region: BoundingBox) -> tuple[Tensor, Tensor]:
            return self.context(
                to_unit_range(region.scale(2).crop(reduced)),
                [region.crop(x) for x in inputs],
                None if memory is None else region.crop(memory),
            )

        features, logit = apply_to_regions(run_network, regions, box.size)
        return AlphaPrediction(box, features, logit, colors, regions)

    def refine_matte(
        self, features: FrameFeatures, trimap: TrimapEstimate, prediction: AlphaPrediction
    ) -> RefinedMatte:
        refine = self._refine if trimap.tile_capacity is None else self._refine_static
        previous = _get_previous_frame(features) if trimap.guidance.warped else None
        return refine(features.pyramid, previous, trimap.guidance, prediction, trimap.tile_capacity)

    def _refine(
        self,
        pyramid: FramePyramid,
        previous: PreviousFrame | None,
        guidance: Guidance,
        prediction: AlphaPrediction,
        tile_capacity: int | None,
    ) -> RefinedMatte:
        blocks = self.refine_blocks(pyramid, guidance, prediction, tile_capacity is not None)
        alpha, foreground = refine_tiles(
            self.tile_refiner, pyramid, previous, guidance, prediction.box, blocks, tile_capacity
        )
        if guidance.labels is not None:
            alpha = alpha.where(guidance.labels == UNKNOWN, guidance.labels / FOREGROUND)
        return RefinedMatte(alpha, foreground, blocks)

    @graph_capturable
    def _refine_static(self, *arguments: Any) -> RefinedMatte:
        return self._refine(*arguments)

    def refine_blocks(
        self,
        pyramid: FramePyramid,
        guidance: Guidance,
        prediction: AlphaPrediction,
        is_static: bool = False,
    ) -> RefinedBlocks:
        box = prediction.box
        image, known = box.crop(pyramid.blocks), box.crop(guidance.known)
        initial = clamp_to_known(logit_to_alpha(prediction.logit.detach()), known)
        solid_weight = initial**16
        colors = LayerColors.estimate(image, (1 - initial) ** 16, solid_weight)
        inputs = [initial * 2 - 1, image * 2 - 1, colors.proximity * 2 - 1]
        inputs.append(colors.compute_features(image, initial))
        memory = box.crop(guidance.warped.features) if guidance.warped else None

        def run_network(region: BoundingBox) -> tuple[Tensor, Tensor, Tensor]:
            return self.cell_refiner(
                region.crop(prediction.features),
                [region.crop(x) for x in inputs],
                None if memory is None else region.crop(memory),
            )

        hidden, residual, logits = apply_to_regions(run_network, prediction.regions, box.size)
        alpha = clamp_to_known(logit_to_alpha(prediction.logit + residual), known)
        if guidance.is_tracked:  # a user's unknown region is never overridden
            alpha, known = remove_isolated_components(alpha, box, guidance, is_static)
        trimap = _compose_refined_trimap(guidance.known, box, logits)
        return RefinedBlocks(alpha, known, hidden, logits, colors, solid_weight, trimap)

    def encode_tracker_memory(self, features: FrameFeatures, trimap: TrimapEstimate) -> Memory:
        roi_tracker, latest = features.roi_tracker, features.previous
        if roi_tracker is None or latest is None or trimap.track is None:
            return {}
        if trimap.roi is None:
            return {key: latest[key] for key in TRACKER_KEYS} | trimap.track.to_memory()
        return roi_tracker.encode_memory(trimap.roi, latest) | trimap.track.to_memory()

    def encode_memory(self, output: DefaultStepOutput) -> Memory:
        pyramid, trimap, refinement = output.features.pyramid, output.trimap, output.refinement
        guidance = trimap.guidance
        encode = self._encode_blocks if trimap.tile_capacity is None else self._encode_static
        blocks, plate = encode(
            pyramid.blocks,
            output.prediction.box,
            guidance.known,
            guidance.warped and guidance.warped.plate,
            refinement.alpha.detach(),
            refinement.blocks.hidden,
            refinement.blocks.trimap,
        )
        reference = pyramid.blocks if guidance.reference_color is None else guidance.reference_color
        alpha = refinement.alpha.detach().half()
        stored = PreviousFrame(blocks, plate, pyramid.frame, alpha, reference)
        memory, roi_tracker = stored.to_memory(), output.features.roi_tracker
        if roi_tracker is None or guidance.is_tracked:
            return memory
        mask = stored.block_alpha if trimap.mask is None else trimap.mask
        return memory | roi_tracker.encode_anchor_memory(mask)

    def _encode_blocks(
        self,
        image: Tensor,
        box: BoundingBox,
        known: Tensor,
        warped_plate: Tensor | None,
        alpha: Tensor,
        hidden: Tensor,
        trimap: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return `PreviousFrame.blocks` and `PreviousFrame.plate`."""
        alpha = functional.avg_pool2d(alpha, alpha.shape[2] // image.shape[2])
        encoded = self.memory_encoder(hidden, box.crop(alpha), box.crop(trimap))
        encoded = encoded * (1 - box.crop(known).sum(1, keepdim=True))
        canvas = encoded.new_zeros(*encoded.shape[:2], *alpha.shape[2:])
        blocks = torch.cat([image, alpha, trimap[:, UNKNOWN, None], box.paste(encoded, canvas)], 1)
        return blocks, compute_clean_plate(image, alpha, warped_plate)

    @graph_capturable
    def _encode_static(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._encode_blocks(*arguments)

    def extract_matte(self, output: DefaultStepOutput) -> Matte:
        pyramid, refinement = output.features.pyramid, output.refinement
        pixels = BoundingBox(0, 0, *pyramid.size)
        blocks = BoundingBox(0, 0, *(-(-side // pyramid.block_size) for side in pyramid.size))
        return Matte(
            pixels.crop(refinement.alpha),
            pixels.crop(refinement.foreground),
            blocks.crop(refinement.blocks.trimap).max(1, keepdim=True).indices.byte(),
            output.trimap.confidence,
        )

    def get_test_time_views(self, height: int, width: int) -> list[TestTimeView]:
        return [
            view
            for view in TEST_TIME_VIEWS
            if view.scale <= 1 or height * width * view.scale**2 <= LARGE_FRAME_PIXELS
        ]


def clamp_to_known(alpha: Tensor, known: Tensor) -> Tensor:
    """Clamp each block's alpha to the range that its known fractions allow."""
    return alpha.clamp(known[:, 1:], 1 - known[:, :1])


def _get_previous_frame(features: FrameFeatures) -> PreviousFrame | None:
    return None if features.previous is None else PreviousFrame.from_memory(features.previous)


def _compose_refined_trimap(known: Tensor, box: BoundingBox, logits: Tensor) -> Tensor:
    """Distribute each block's unknown fraction among the classes. Known blocks are unchanged."""
    unknown = 1 - known.sum(1, keepdim=True)
    trimap = torch.cat([known[:, :1], torch.zeros_like(unknown), known[:, 1:]], 1)
    return box.paste(box.crop(trimap) + box.crop(unknown) * logits.detach().softmax(1), trimap)


def _compute_known_fractions(labels: Tensor, block_size: int) -> Tensor:
    classes = torch.cat([labels == BACKGROUND, labels == FOREGROUND], 1)
    return functional.avg_pool2d(classes.float(), block_size)
