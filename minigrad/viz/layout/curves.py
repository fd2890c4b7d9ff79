"""The corners of a route as Bézier curves."""

from __future__ import annotations

import math

from ..diagram.diagram import Point

BEND, HEAD = 9, 8  # of an arrow: the radius of its corners, and the length of its head


def with_head(corners: list[Point], bend: float = BEND) -> tuple[list[Point], Point]:
    """The curve of an arrow that follows the corners, and the tip of its head."""
    *_, before, tip = corners
    return rounded([*corners[:-1], _towards(tip, before, HEAD)], bend), tip


def rounded(corners: list[Point], bend: float = BEND) -> list[Point]:
    """The control points of straight lines, with a bend at each corner."""
    points = [corners[0]]
    for before, corner, after in zip(corners, corners[1:], corners[2:]):
        enter, leave = _towards(corner, before, bend), _towards(corner, after, bend)
        points += [points[-1], enter, enter, corner, corner, leave]
    return [*points, points[-1], corners[-1], corners[-1]]


def _towards(a: Point, b: Point, distance: float) -> Point:
    """The point at a distance from `a` on the way to `b`, or else halfway there."""
    fraction = distance / max(math.dist(a, b), 2 * distance)
    return a[0] + (b[0] - a[0]) * fraction, a[1] + (b[1] - a[1]) * fraction
