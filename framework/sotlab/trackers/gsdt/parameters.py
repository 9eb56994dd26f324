"""GSDT's parameters and their allowed values. docs/gsdt.md explains each one."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from sotlab.utils.errors import InputError
from sotlab.utils.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat, validate_fields

Degrees = Annotated[float, Meta(ge=0, le=90)]


@dataclass(kw_only=True, eq=False)
class GSDTParameters:
    particles: Annotated[int, Meta(ge=10)] = 300
    rounds: Annotated[int, Meta(ge=1, le=5)] = 3
    spread: Annotated[float, Meta(ge=0.01, le=10)] = 0.3
    momentum: UnitFloat = 0.7
    motion_prior: NonNegativeFloat = 0.05
    scale_step: Annotated[float, Meta(ge=0, le=0.5)] = 0.02
    aspect_step: Annotated[float, Meta(ge=0, le=0.5)] = 0.007
    rotation_step: Degrees = 0.0
    size_rate: UnitFloat = 0.5
    temperature: NonNegativeFloat = 0.05

    patch_size: Annotated[int, Meta(ge=4)] = 32
    block_size: Annotated[int, Meta(ge=2)] = 8
    covariance_floor: Annotated[float, Meta(ge=1e-4)] = 0.04
    edge_weight: Annotated[float, Meta(ge=0.01)] = 0.25
    colour_weight: NonNegativeFloat = 1.2
    contrast_weight: NonNegativeFloat = 0.9

    kernel: Literal["gaussian", "linear"] = "gaussian"
    sigma: Annotated[float, Meta(ge=0.1)] = 20.0
    graph: Literal["local", "zhang"] = "local"
    neighbours: PositiveInt = 7
    object_affinity: UnitFloat = 0.015
    background_affinity: UnitFloat = 0.3
    beta: NonNegativeFloat = 0.5
    unlabelled: Annotated[int, Meta(ge=2)] = 60
    template_size: Annotated[int, Meta(ge=2)] = 10
    sparsity: Annotated[float, Meta(ge=1e-3, le=1)] = 0.2
    ridge: Annotated[float, Meta(ge=1e-4)] = 0.01
    dimensions: Annotated[int, Meta(ge=1, le=10)] = 1
    score: Literal["signed", "distance"] = "signed"

    positives: Annotated[int, Meta(ge=2)] = 50
    negatives: Annotated[int, Meta(ge=2)] = 300
    anchors: NonNegativeInt = 15
    positive_interval: PositiveInt = 3
    negative_rule: Literal["around", "lowest"] = "around"
    near_negatives: PositiveInt = 20
    hard_negatives: NonNegativeInt = 10
    hold_below: UnitFloat = 0.6

    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        validate_fields(self, "GSDT's ")
        if self.patch_size % self.block_size:
            raise InputError(f"GSDT's block_size={self.block_size} must divide patch_size={self.patch_size}")
        for name, limit_name in (("anchors", "positives"), ("template_size", "patch_size")):
            value, limit = getattr(self, name), getattr(self, limit_name)
            if value >= limit:
                raise InputError(f"GSDT's {name}={value} must be less than {limit_name}={limit}")

    @property
    def labelled(self) -> int:
        """The number of labelled samples."""
        return self.positives + self.negatives
