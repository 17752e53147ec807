"""Every training setting, declared once. The command line, the presets and saved files all come from here.

This module imports no torch, so that `--help` is quick.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fastguide.runtime.declared import Checked, setting


@dataclass(frozen=True)
class Settings(Checked):
    steps: int = setting(1500, "Training steps.", low=1)
    batch_size: int = setting(64, "Samples a step, in each process.", low=2)
    lr: float = setting(2e-5, "Learning rate of the guidance network.")
    head_boost: float = setting(30.0, "Factor on that rate for the network's last layer.")
    beta1: float = setting(0.5, "Adam's beta1 for the guidance network.", high=0.9999)
    beta2: float = setting(0.999, "Adam's beta2 for the guidance network.", high=0.99999)
    warmup_steps: int = setting(50, "Steps over which the learning rates rise from zero.")
    decay: bool = setting(True, "Let the guidance network's learning rate fall linearly to zero.")
    average: float = setting(0.3, "Return weights averaged over about this share of the steps (0: the last).", high=1)
    initial_omega: float = setting(1.0, "The constant weight that the network starts as.", low=1e-3)
    sees_state: bool = setting(True, "Give the network the statistics of x_s (table 3).")
    sampling_steps: int = setting(32, "Euler steps wherever training samples (table 10).", low=1)
    shift: float = setting(1.0, "Shift of those steps toward the noise, as in diffusers.", low=1e-3)
    reward_batch_size: int = setting(1024, "Samples in each call of the reward.", low=1)
    checkpoint_every: int = setting(250, "Steps between checkpoints and held-out scores.", low=1)


@dataclass(frozen=True)
class OneStepSettings(Settings):
    """The paper's objectives, which all judge one guided step from noised data."""

    generator: str = setting("mlp", "mlp reads the statistics, conv the latents (table 11).", choices=("mlp", "conv"))
    min_step: float = setting(0.1, "delta, the shortest step t - s (tables 4 and 9).", low=1e-4, high=0.5)
    max_step: float = setting(0.35, "The longest step t - s. The paper has no limit, which is 1.", low=1e-4, high=1)
    time_margin: float = setting(0.01, "zeta, the distance that times keep from 0 and 1.", high=0.2)
    times: str = setting("paper", "p(s, t): section 3.2's, or appendix B.9's.", choices=("paper", "uniform", "beta"))
    time_alpha: float = setting(1.0, "alpha of the Beta-trapezoid times (table 15).", low=0.01)
    time_beta: float = setting(2.0, "beta of the Beta-trapezoid times (table 15).", low=0.01)
    shared_noise: bool = setting(False, "Noise the real and the guided sample alike (table 12).")
    shared_pairs: bool = setting(False, "Take both from the same image and caption (table 13).")
    reward_weight: float = setting(0.25, "eta, the weight of the reward; 0 leaves it out (tables 9 and 14).")


@dataclass(frozen=True)
class GanSettings(OneStepSettings):
    critic_lr: float = setting(1e-3, "Learning rate of the discriminator.")
    critic_beta1: float = setting(0.5, "Adam's beta1 for the discriminator.", high=0.9999)
    critic_beta2: float = setting(0.99, "Adam's beta2 for the discriminator.", high=0.99999)
    head_start: float = setting(0.1, "Share of the steps in which only the discriminator learns.", high=0.9)
    r1_weight: float = setting(0.1, "gamma, the weight of the R1 penalty.")
    r1_every: int = setting(4, "Steps between R1 penalties.", low=1)
    omega_penalty: float = setting(1e-5, "a, in the penalty a * t^2 * omega^2.")


@dataclass(frozen=True)
class MmdSettings(OneStepSettings):
    particles: int = setting(4, "Samples that share their times, and are compared as two clouds.", low=2)
    exponent: float = setting(1.75, "Exponent of the energy kernel.", low=0.1, high=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size % min(self.particles, self.batch_size):
            raise ValueError(f"batch_size must be a multiple of particles ({self.particles}), got {self.batch_size}")


@dataclass(frozen=True)
class RolloutSettings(Settings):
    window: float = setting(0.43, "Share of the steps that are guided; 1 skips none.", low=0.05, high=1)
    strong_omega: float = setting(6.5, "The constant weight whose reward strength 1 must match.", low=0.1)
    least_eta: float = setting(0.0, "The reward's weight at strength 0.", high=1)
    reference_size: int = setting(2048, "Real samples that the distance is measured to.", low=2)
    probe_size: int = setting(256, "Samples of each constant weight, from which the terms are scaled.", low=4)


# Each objective's settings, and its defaults where they differ from those above.
OBJECTIVES: dict[str, tuple[type[Settings], dict[str, Any]]] = {
    "gan": (GanSettings, {}),
    "mmd-sc": (MmdSettings, {"steps": 600, "lr": 5e-5, "beta1": 0.9}),
    "mmd-mc": (MmdSettings, {"batch_size": 128, "particles": 16, "lr": 5e-5, "beta1": 0.9}),
    "rollout": (
        RolloutSettings,
        {
            "steps": 400,
            "lr": 2e-4,
            "head_boost": 15.0,
            "beta1": 0.9,
            "beta2": 0.99,
            "warmup_steps": 10,
            "average": 0.05,
            "sampling_steps": 24,
            "checkpoint_every": 50,
        },
    ),
}
DEFAULT_OBJECTIVE = "rollout"

_TABLE_16 = {
    "steps": 60_000,
    "batch_size": 128,
    "lr": 2e-5,
    "head_boost": 1.0,
    "beta1": 0.9,
    "warmup_steps": 5000,
    "decay": False,
    "average": 0.0,
    "sampling_steps": 128,
    "checkpoint_every": 2000,
    "max_step": 1.0,
    "reward_weight": 0.25,
    "critic_lr": 1e-5,
    "particles": 4,
    "head_start": 0.0,
    "r1_weight": 0.1,
}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": _TABLE_16 | {"r1_every": 4, "omega_penalty": 1e-5},
    "paper-xs": _TABLE_16 | {"r1_every": 5, "omega_penalty": 0.1},
}


def choose_objective(objective: str | None, preset: str | None) -> str:
    """The presets are the paper's settings, so they go with its objective unless another is named."""
    return objective or ("gan" if preset else DEFAULT_OBJECTIVE)


def make_settings(objective: str, preset: str | None = None, **changes: Any) -> Settings:
    """The objective's defaults, then the preset, then `changes`."""
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {', '.join(OBJECTIVES)}, got {objective!r}")
    if preset is not None and preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}")
    kind, defaults = OBJECTIVES[objective]
    if preset is not None and not issubclass(kind, OneStepSettings):
        raise ValueError(f"the presets are for the paper's objectives, not for {objective}: leave the preset out")
    names = {field.name for field in dataclasses.fields(kind)}
    if unknown := sorted(changes.keys() - names):
        raise TypeError(
            f"the {objective} objective has no setting {', '.join(unknown)}: it has {', '.join(sorted(names))}"
        )
    from_preset = {name: value for name, value in PRESETS.get(preset or "", {}).items() if name in names}
    return kind(**defaults | from_preset | changes)
