"""What a circuit is made of, before it is laid out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .labels import Markup

# A state before the step or after it, an input, a layer of weights, or an operation between them.
# Only the layout makes junctions: the dots at which several wires go on as one.
Kind = Literal["before", "input", "gate", "operation", "after", "junction"]


@dataclass(eq=False)
class Part:
    kind: Kind
    text: Markup
    sources: list[Part] = field(default_factory=list)
    name: Markup = ""  # written beside its outgoing wire
    state: str | None = None  # of a "before" or "after" part, unless that is a mere output
