"""What the page of a picture steps through: the forward pass, and then the backward one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .labels import Markup


class Share(NamedTuple):
    """What one scene adds to a weight's gradient. Both texts are numbers, or else norms."""

    added: Markup
    total: Markup  # so far
    fraction: float  # the total's norm, as a part of the largest that it ever has


@dataclass
class Scene:
    title: Markup  # what is being computed, such as h₃
    boxes: list[str]  # its nodes in the DOT
    is_backward: bool = False
    equations: list[Markup] = field(default_factory=list)
    numbers: list[tuple[Markup, Markup]] = field(default_factory=list)  # each with its name
    shares: dict[Markup, Share] = field(default_factory=dict)  # by the weights' symbols
