"""Routing a circuit's wires along the lines of a grid, as on a printed circuit board.

Each wire takes the cheapest way that passes no part and shares no stretch of a line with another
wire. Two wires meet only where they cross at a right angle, and neither turns or branches there.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict

from ..diagram.parts import Part

Site = tuple[int, int]  # where two lines of the grid cross
UP, DOWN, LEFT, RIGHT = DIRECTIONS = (0, 1), (0, -1), (-1, 0), (1, 0)

# The costs of what a wire should avoid, where one step along the grid costs 1:
BEND, CROSSING = 4, 6
BEND_AT_PART = 3  # which may block one of the part's four sides
SIDE_OF_GATE = 5  # a gate reads from below if it can


class Blocked(Exception):
    """The wires that are there already leave no way for the next."""


class Board:
    def __init__(self, sites: dict[Part, Site], lines: set[Part], low: Site, high: Site) -> None:
        """Wires stay between the corners `low` and `high`. `lines` has the parts on state lines."""
        self.sites, self.lines, self.low, self.high = sites, lines, low, high
        self.parts = set(sites.values())
        self.beside_parts = {_step(site, way) for site in self.parts for way in DIRECTIONS}
        # For each part's wire, the path from the part to each site that the wire reaches.
        self.paths: dict[Part, dict[Site, list[Site]]] = defaultdict(dict)
        self.taken: set[tuple[Site, Site]] = set()
        self.wires_at: dict[Site, set[Part]] = defaultdict(set)

    def connect(self, source: Part, target: Part) -> list[Site]:
        """Branch the source's wire off to the target, and return the whole path between them."""
        branch = self._search(source, target)
        path = self.paths[source].get(branch[0], branch[:1]) + branch[1:]
        for length, site in enumerate(path[1:-1], 2):
            self.paths[source].setdefault(site, path[:length])
            self.wires_at[site].add(source)
        for a, b in itertools.pairwise(branch):
            self.taken |= {(a, b), (b, a)}
        return path

    def _exits(self, part: Part) -> tuple[Site, ...]:
        if part in self.lines or part.kind == "before":
            return (RIGHT,)
        return (UP,) if part.kind in ("gate", "input") else (UP, RIGHT, DOWN, LEFT)

    def _search(self, source: Part, target: Part) -> list[Site]:
        """A* search from anywhere on the wire so far, over pairs of a site and a direction."""
        goal, wire = self.sites[target], self.paths[source]
        queue: list[tuple[int, int, int, Site, list[Site]]] = []
        order = itertools.count()

        def push(cost: int, way: Site, path: list[Site]) -> None:
            x, y = _step(path[-1], way)
            estimate = cost + abs(x - goal[0]) + abs(y - goal[1])
            heapq.heappush(queue, (estimate, next(order), cost, way, path))

        for way in () if wire else self._exits(source):
            push(0, way, [self.sites[source]])
        for site in (site for site in wire if self.wires_at[site] == {source}):
            for way in DIRECTIONS:
                goes_straight_on = _step(wire[site][-2], way) == site
                push(0 if goes_straight_on else self._bend(site), way, [site])

        seen = set()
        while queue:
            _, _, cost, way, path = heapq.heappop(queue)
            site = _step(path[-1], way)
            if (site, way) in seen or (path[-1], site) in self.taken:
                continue
            seen.add((site, way))
            if site == goal and (-way[0], -way[1]) not in self._reserved(target):
                return [*path, site]
            if site in self.parts or site in wire or not self._is_inside(site):
                continue
            is_crossing, path = bool(self.wires_at.get(site)), [*path, site]
            for turn in [way] if is_crossing else [way, way[::-1], (-way[1], -way[0])]:
                extra = CROSSING * is_crossing
                if turn != way:
                    extra += self._bend(site)
                if target.kind == "gate" and turn != UP and _step(site, turn) == goal:
                    extra += SIDE_OF_GATE
                push(cost + 1 + extra, turn, path)
        raise Blocked

    def _bend(self, site: Site) -> int:
        return BEND + BEND_AT_PART * (site in self.beside_parts)

    def _reserved(self, part: Part) -> tuple[Site, ...]:
        """The side that is kept for a part's outgoing wire, if only one will do."""
        exits = self._exits(part)
        return exits if len(exits) == 1 else ()

    def _is_inside(self, site: Site) -> bool:
        return self.low[0] <= site[0] <= self.high[0] and self.low[1] <= site[1] <= self.high[1]


def _step(site: Site, way: Site) -> Site:
    return site[0] + way[0], site[1] + way[1]
