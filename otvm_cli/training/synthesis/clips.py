"""Synthesize training clips: a moving subject over its original or a replaced background."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.training.synthesis import augment
from otvm_cli.training.synthesis.assets import AssetStore, ForegroundAsset
from otvm_cli.training.synthesis.backgrounds import create_uniform_background, sample_collage
from otvm_cli.training.synthesis.motion import FrameWarp, sample_warps

# A translucent subject over clutter is ambiguous, and its error would dominate the loss.
TRANSLUCENT_ORIGINAL_PROBABILITY = 0.85


@dataclass(frozen=True)
class SynthesisConfig:
    scales: tuple[float, ...]  # output pixels per source pixel, sampled uniformly
    original_background_probability: float = 0.0  # for a photo
    # The next six apply to clips with a replaced background.
    fur_probability: float = 0.0
    holes_probability: float = 0.0
    cords_probability: float = 0.0
    long_hair_probability: float = 0.0
    retexture_probability: float = 0.0  # the foreground takes a collage's colors
    collage_probability: float = 0.0
    large_frame_probability: float = 0.0  # a batch simulates crops of 4K frames
    rotation_probability: float = 0.0  # a crop has an arbitrary angle
    deforms: bool = False
    max_band_width: int = 26
    real_background_probability: float = 0.45  # if the store has any; before the other kinds
    distractor_probability: float = 0.0  # a second subject moves behind the first
    occluder_probability: float = 0.0  # or in front of it
    near_color_probability: float = 0.0  # the background's mean approaches the edge's color
    low_light_probability: float = 0.0
    background_defocus_probability: float = 0.0


@dataclass(frozen=True)
class SyntheticClip:
    """Each list has one image per frame."""

    frames: list[NDArray]  # (H, W, 3) uint8
    alphas: list[NDArray]  # (H, W) float32
    foregrounds: list[NDArray]  # (H, W, 3) float32, valid where alpha > 0
    backgrounds: list[NDArray]
    has_original_background: bool = False  # then `backgrounds` is valid only where alpha is 0


def synthesize_clip(
    store: AssetStore,
    config: SynthesisConfig,
    rng: np.random.Generator,
    frame_count: int,
    size: tuple[int, int],
    full_subject: bool = False,
) -> SyntheticClip:
    """Return frames of (height, width): a crop at a soft pixel, unless `full_subject`."""
    index = int(rng.integers(len(store)))
    assets = store.sample_frames(index, frame_count, rng)
    probability = config.original_background_probability / (2 if full_subject else 1)
    if probability and not full_subject and is_translucent(assets[0]):
        probability = TRANSLUCENT_ORIGINAL_PROBABILITY
    has_original_background = assets[0].photo is not None and rng.random() < probability
    variants = {
        "fur": config.fur_probability,
        "holes": config.holes_probability,
        "cords": config.cords_probability,
        "long_hair": config.long_hair_probability,
    }
    thresholds = np.cumsum(list(variants.values()))
    if not has_original_background and (choice := rng.random()) < thresholds[-1]:
        kind = list(variants)[thresholds.searchsorted(choice, "right")]
        assets = [store.get_variant(index, kind)] * frame_count
    center, scale = (
        _fit_subject(assets[0], size, rng)
        if full_subject
        else _sample_edge_crop(assets[0], size, rng, config)
    )
    speed = float(np.exp(rng.normal(np.log(3.5), 0.9)).clip(0, 25))
    if full_subject:  # the tracker needs more motion than an edge crop does
        speed *= size[0] / 300
    if frame_count == 1 and rng.random() < 0.6:
        speed = 0
    deformation_speed = speed * rng.choice([0.15, 0.35, 0.8]) * config.deforms
    is_rotated = (
        config.rotation_probability
        and not full_subject
        and rng.random() < config.rotation_probability
    )
    rotation = rng.uniform(-np.pi, np.pi) if is_rotated else 0
    warps = sample_warps(rng, frame_count, size, center, scale, speed, deformation_speed, rotation)
    layers = [warp.render(asset.cutout) for warp, asset in zip(warps, assets, strict=True)]
    exposure = augment.sample_exposure(config.low_light_probability, rng)
    if has_original_background:
        return _render_original(assets, warps, layers, exposure, rng)
    if rng.random() < 0.15:
        defocus = rng.uniform(0.5, 2.5)
        layers = [cv2.GaussianBlur(layer, (0, 0), defocus) for layer in layers]
    matrix = augment.sample_color_matrix(rng)
    alphas = [layer[..., 3].clip(0, 1) for layer in layers]
    if rng.random() < config.retexture_probability:
        foregrounds = _render_textures([sample_collage(store, rng)] * frame_count, warps, rng)
    else:
        foregrounds = [
            augment.apply_color_matrix(_unpremultiply(layer), matrix) for layer in layers
        ]
    backgrounds = _render_backgrounds(
        store, assets, config, rng, size, speed, 2 if full_subject else 1
    )
    subject_pixels = foregrounds[0][::4, ::4][alphas[0][::4, ::4] > 0.5]
    if len(subject_pixels) and rng.random() < 0.2:
        augment.match_histogram(
            backgrounds,
            backgrounds[0][::4, ::4].reshape(-1, 3),
            subject_pixels,
            rng.uniform(0.3, 0.9),
        )
    elif rng.random() < config.near_color_probability:
        augment.shift_to_edge_color(backgrounds, foregrounds[0], alphas[0], rng.uniform(0.4, 1))
    if (choice := rng.random()) < config.distractor_probability + config.occluder_probability:
        others = _render_other_subject(store, config, rng, frame_count, size, speed, full_subject)
        for alpha, background, other in zip(alphas, backgrounds, others, strict=True):
            _add_other_subject(alpha, background, other, choice < config.occluder_probability)
    foregrounds, backgrounds = ([x * exposure for x in xs] for xs in (foregrounds, backgrounds))
    composites = [
        cv2.blendLinear(f, b, a, 1 - a)
        for f, b, a in zip(foregrounds, backgrounds, alphas, strict=True)
    ]
    return SyntheticClip(augment.degrade_frames(composites, rng), alphas, foregrounds, backgrounds)


def _render_original(
    assets: list[ForegroundAsset],
    warps: list[FrameWarp],
    layers: list[NDArray],
    exposure: float,
    rng: np.random.Generator,
) -> SyntheticClip:
    matrix = augment.sample_color_matrix(rng) * exposure
    photos = [
        warp.render(np.asarray(asset.photo), mirrored_border=True)
        for warp, asset in zip(warps, assets, strict=True)
    ]
    images = [
        augment.apply_color_matrix(cv2.cvtColor(p, cv2.COLOR_RGBA2RGB), matrix) for p in photos
    ]
    alphas = [photo[..., 3].clip(0, 1) for photo in photos]
    foregrounds = [augment.apply_color_matrix(_unpremultiply(layer), matrix) for layer in layers]
    for foreground, image, layer in zip(foregrounds, images, layers, strict=True):
        np.copyto(foreground, image, where=layer[..., 3:] == 0)  # outside the photo
    gamma = np.exp(rng.normal(0, 0.15))  # near 1, to keep the compositing equation valid
    images, foregrounds = ([cv2.pow(x, gamma) for x in group] for group in (images, foregrounds))
    return SyntheticClip(
        augment.degrade_frames(images, rng),
        alphas,
        foregrounds,
        images,
        has_original_background=True,
    )


def _render_other_subject(
    store: AssetStore,
    config: SynthesisConfig,
    rng: np.random.Generator,
    frame_count: int,
    size: tuple[int, int],
    speed: float,
    full_subject: bool,
) -> list[NDArray]:
    """Return straight RGBA frames of a subject that moves independently of the first."""
    asset = store.sample_frames(int(rng.integers(len(store))), 1, rng)[0]
    if full_subject:  # smaller and off center, so that the first subject can still be tracked
        center, scale = _fit_subject(asset, size, rng)
        scale *= 0.6
        center += rng.normal(0, 0.3, 2) * size[::-1] / scale
    else:
        center, scale = _sample_edge_crop(asset, size, rng, config)
    warps = sample_warps(rng, frame_count, size, center, scale, speed, speed / 4)
    matrix = augment.sample_color_matrix(rng)
    layers = (warp.render(asset.cutout) for warp in warps)
    return [
        np.dstack([augment.apply_color_matrix(_unpremultiply(layer), matrix), layer[..., 3]])
        for layer in layers
    ]


def _add_other_subject(
    alpha: NDArray, background: NDArray, other: NDArray, is_in_front: bool
) -> None:
    """Move RGBA `other` into `background`, in place. In front, it also occludes `alpha`."""
    coverage = other[..., 3].clip(0, 1)
    if is_in_front:
        alpha *= 1 - coverage
        coverage = np.minimum(coverage / (1 - alpha + 1e-5), 1)
    background += (other[..., :3] - background) * coverage[..., None]


def is_translucent(asset: ForegroundAsset) -> bool:
    alpha = asset.cutout[::16, ::16, 3]
    return bool(2 * (alpha > 243).sum() < (alpha > 12).sum())


def _unpremultiply(layer: NDArray) -> NDArray:
    return cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB) / cv2.merge([layer[..., 3] + 1e-5] * 3)


def _sample_edge_crop(
    asset: ForegroundAsset, size: tuple[int, int], rng: np.random.Generator, config: SynthesisConfig
) -> tuple[NDArray, float]:
    subsampled_alpha = np.array(asset.cutout[::5, ::5, 3])
    edge_indices = np.flatnonzero((subsampled_alpha > 12) & (subsampled_alpha < 243))
    if len(edge_indices) == 0:  # a binary mask
        edge_indices = np.flatnonzero(
            np.diff(subsampled_alpha, axis=1, append=subsampled_alpha[:, -1:])
        )
    flat_index = rng.choice(edge_indices) if len(edge_indices) else subsampled_alpha.size // 2
    scale = float(rng.choice(config.scales))
    center = np.array(np.unravel_index(flat_index, subsampled_alpha.shape)[::-1]) * 5.0
    return center + rng.normal(0, min(size) / 8 / scale, 2), scale


def _fit_subject(
    asset: ForegroundAsset, size: tuple[int, int], rng: np.random.Generator
) -> tuple[NDArray, float]:
    x, y, width, height = cv2.boundingRect((asset.cutout[..., 3] > 30).astype(np.uint8))
    scale = min(size[0] / max(height, 32), size[1] / max(width, 32)) * rng.uniform(0.45, 1.15)
    offset = rng.normal(0, 0.1, 2) * size[::-1] / scale
    return np.array([x + width / 2, y + height / 2]) + offset, scale


def _render_backgrounds(
    store: AssetStore,
    assets: list[ForegroundAsset],
    config: SynthesisConfig,
    rng: np.random.Generator,
    size: tuple[int, int],
    speed: float,
    area_scale: float,
) -> list[NDArray]:
    images = [asset.background for asset in assets if asset.background is not None]
    scale = float(rng.choice([0.33, 0.5, 0.7, 1.0]))
    if not images and store.background_paths and rng.random() < config.real_background_probability:
        images, scale = [store.sample_background(rng)] * len(assets), 0.25 + scale
    if not images and rng.random() < config.collage_probability:
        images, scale = [sample_collage(store, rng)] * len(assets), 0.4 + scale
    if not images and store.background_indices and rng.random() < 0.85:
        other_assets = store.sample_frames(
            int(rng.choice(store.background_indices)), len(assets), rng
        )
        images = [np.asarray(p.background if p.photo is None else p.photo) for p in other_assets]
    images = images or [create_uniform_background(rng)] * len(assets)
    center = rng.uniform(0.2, 0.8, 2) * images[0].shape[1::-1]
    speed *= rng.choice([0, 0.5, 1.5])
    # Simulates parallax, wind and water.
    deformation_speed = config.deforms * rng.choice([0, 0.3, 1]) * (speed / 3 + 0.7)
    warps = sample_warps(
        rng, len(assets), size, center, scale * np.sqrt(area_scale), speed, deformation_speed
    )
    backgrounds = _render_textures(images, warps, rng)
    probability = config.background_defocus_probability
    if probability and rng.random() < probability:
        sigma = np.exp(rng.uniform(0.5, 2.8))
        backgrounds = [cv2.GaussianBlur(image, (0, 0), sigma) for image in backgrounds]
    return backgrounds


def _render_textures(
    images: list[NDArray], warps: list[FrameWarp], rng: np.random.Generator
) -> list[NDArray]:
    """Warp each image to fill the frame, and apply one random color transform."""
    matrix = augment.sample_color_matrix(rng)
    rendered = (v.render(p, mirrored_border=True) for v, p in zip(warps, images, strict=True))
    return [
        augment.apply_color_matrix(np.ascontiguousarray(image[..., :3]), matrix)
        for image in rendered
    ]
