"""The training stages of both models, as data."""

from dataclasses import dataclass, replace
from functools import partial

from otvm_cli.training.losses import LOSS_TERMS, Objective
from otvm_cli.training.synthesis.clips import SynthesisConfig

ALL_PARAMETER_GROUPS = ("propagation", "memory", "alpha", "refinement")


@dataclass(frozen=True)
class Phase:
    """Consecutive steps that train the same parameter groups. Stage 1 has two phases."""

    stage: int
    name: str
    parameter_groups: tuple[str, ...]
    step_count: int
    # Each batch samples one string, with a letter for the source of each frame's trimap: Given,
    # a Rough (simulated) tracker mask, Propagated by the model, or Cached tracker outputs.
    guidance: tuple[str, ...]
    learning_rate: float
    objective: Objective
    joint: bool = True  # whether alpha and hidden features are memorized
    freezes_batch_norm: bool = True
    crop_sizes: tuple[int, ...] = (320,)
    batch_size: int = 4
    blocks_only_probability: float = 0.0  # of skipping the full-resolution layers in a step

    @property
    def uses_tracker(self) -> bool:
        return "C" in "".join(self.guidance)

    def remove_tracker(self) -> "Phase":
        """Replace cached tracker outputs with simulated masks, and freeze the trimap decoder."""
        if not self.uses_tracker:
            return self
        return replace(
            self,
            guidance=tuple(letters.replace("C", "R") for letters in self.guidance),
            parameter_groups=tuple(
                group for group in self.parameter_groups if group != "propagation"
            ),
        )


@dataclass(frozen=True)
class Recipe:
    """The training configuration of one model family."""

    phases: tuple[Phase, ...]
    synthesis: SynthesisConfig
    optimizer: str
    backbone: str

    def compute_learning_rate_factor(self, step: int, step_count: int) -> float:
        """Return the multiplier of a phase's learning rate at `step`."""
        if self.optimizer == "radam":
            return 1.0 if step < 0.9 * step_count else 0.1
        return min((step + 1) / min(40, step_count / 4), 1.0, 0.02 + (1 - step / step_count) / 0.7)


_APPENDIX_B_WEIGHTS = {
    name: 1.0 if name.startswith("alpha") else 0.25
    for name in LOSS_TERMS
    if name not in ("alpha_squared", "visible_foreground")
}
_TRIMAP_OBJECTIVE = Objective({}, {}, propagated_trimap=1, refined_trimap=0)
_PAPER_OBJECTIVE = Objective(
    _APPENDIX_B_WEIGHTS, _APPENDIX_B_WEIGHTS, propagated_trimap=1, refined_trimap=1
)
_create_paper_phase = partial(
    Phase, guidance=("GPP",), learning_rate=1e-5, objective=_PAPER_OBJECTIVE
)

PAPER = Recipe(
    phases=(
        _create_paper_phase(
            1,
            "alpha",
            ("alpha",),
            100_000,
            guidance=("GGG",),
            objective=Objective(_APPENDIX_B_WEIGHTS, {}, propagated_trimap=0, refined_trimap=0),
            joint=False,
        ),
        _create_paper_phase(
            1, "trimap", ("propagation",), 400_000, objective=_TRIMAP_OBJECTIVE, joint=False
        ),
        _create_paper_phase(2, "refinement", ("alpha", "refinement"), 50_000, joint=False),
        _create_paper_phase(3, "memory", ("propagation", "memory"), 50_000),
        _create_paper_phase(4, "joint", ALL_PARAMETER_GROUPS, 80_000),
    ),
    synthesis=SynthesisConfig(scales=(1, 320 / 480, 320 / 640)),
    optimizer="radam",
    backbone="resnet50",
)

_DEFAULT_OBJECTIVE = Objective(
    predicted={"alpha": 0.5, "alpha_squared": 1},
    refined={
        "alpha": 1,
        "alpha_squared": 2,
        "alpha_gradient": 0.5,
        "alpha_temporal": 0.5,
        "visible_foreground": 0.5,
    },
    propagated_trimap=0.3,
    refined_trimap=0.03,
    tight_trimaps=True,
    balances_gradients=True,
)

_create_default_phase = partial(
    Phase, objective=_DEFAULT_OBJECTIVE, crop_sizes=(192,), batch_size=8
)

DEFAULT = Recipe(
    phases=(
        _create_default_phase(
            1,
            "alpha",
            ("alpha", "refinement"),
            5000,
            guidance=("G", "G", "G", "R", "GR"),
            learning_rate=1.5e-3,
            freezes_batch_norm=False,
        ),
        _create_default_phase(
            1,
            "trimap",
            ("propagation",),
            400,
            guidance=("C",),
            learning_rate=3e-3,
            objective=replace(_TRIMAP_OBJECTIVE, tight_trimaps=True, balances_gradients=True),
            freezes_batch_norm=False,
            crop_sizes=(288,),
        ),
        _create_default_phase(
            2,
            "refinement",
            ("alpha", "refinement"),
            2200,
            guidance=("G", "G", "GR", "GC", "GCC", "CC"),
            learning_rate=8e-4,
            crop_sizes=(192, 288),
            batch_size=7,
        ),
        _create_default_phase(
            3,
            "memory",
            ("propagation", "memory"),
            450,
            guidance=("GCC", "GC", "CCC"),
            learning_rate=2e-3,
            crop_sizes=(288,),
            batch_size=4,
        ),
        _create_default_phase(
            4,
            "joint",
            ALL_PARAMETER_GROUPS,
            1500,
            guidance=(*"GGGGGGG", "GR", "GR", "RRR", "GC", "GCC", "CCC"),
            learning_rate=4e-4,
            crop_sizes=(192, 288, 288),
            blocks_only_probability=0.7,
        ),
    ),
    synthesis=SynthesisConfig(
        scales=(0.33, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.3),
        original_background_probability=0.35,
        fur_probability=0.25,
        holes_probability=0.08,
        cords_probability=0.08,
        long_hair_probability=0.25,
        retexture_probability=0.06,
        collage_probability=0.55,
        large_frame_probability=0.05,
        rotation_probability=0.25,
        deforms=True,
        max_band_width=90,
        distractor_probability=0.15,
        occluder_probability=0.05,
        near_color_probability=0.04,
        low_light_probability=0.1,
        background_defocus_probability=0.2,
    ),
    optimizer="muon",
    backbone="resnet18",
)

RECIPES = {"default": DEFAULT, "paper": PAPER}
