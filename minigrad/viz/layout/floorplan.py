"""The row and the column of each part of a circuit.

From the top down there are: a straight line for each state that passes no gate on its path through
the step; the operations; the row of gates; the other states; and the inputs. From left to right,
each part stands over the operand that comes last, or else in a new column.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from ..diagram.parts import Part

MOST_SOURCES = 3  # a part has four sides, and its result needs one
GATES = 1  # the row of the gates


class Floorplan:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = list(parts)  # with the junctions, each after its sources
        self.sources = {part: list(dict.fromkeys(part.sources)) for part in parts}
        self.lines = self._find_lines()
        self.on_line = {part for line in self.lines for part in line}
        self.straight = {pair for line in self.lines for pair in itertools.pairwise(line)}
        self._add_junctions()
        self.row = self._rows()
        self.column: dict[Part, int] = {}
        self._columns: dict[int, list[Part]] = defaultdict(list)
        for part in self._left_to_right():
            self.column[part] = self._choose_column(part)
            self._columns[self.column[part]].append(part)
        last = max(self.column.values(), default=0) + 1
        self.column |= {part: last for part in parts if part.kind == "after"}

    def _find_lines(self) -> list[list[Part]]:
        """The states' paths that pass no gate; or, if there is none, the one that passes fewest."""
        lines: list[list[Part]] = []
        ends = [part for part in self.parts if part.kind == "after" and part.state is not None]
        while True:
            taken = set(itertools.chain(*lines))
            paths = [self._path_to(end, taken) for end in ends]
            best = min(filter(None, paths), key=_cost, default=None)
            if not best or (lines and any(part.kind == "gate" for part in best)):
                return lines
            lines.append(best)

    def _path_to(self, end: Part, taken: set[Part]) -> list[Part]:
        """The cheapest path of a state through the step that avoids `taken`, or an empty list."""
        best: dict[Part, list[Part]] = {}
        for part in (part for part in self.parts if part not in taken):
            if part.kind == "before" and part.state == end.state:
                best[part] = [part]
            elif paths := [best[each] for each in part.sources if each in best]:
                best[part] = [*min(paths, key=_cost), part]
        return best.get(end, [])

    def _add_junctions(self) -> None:
        """Merge wires at junctions.

        What most gates read, such as h and x, reaches them on one wire. So do the sources for which
        a part has no side left.
        """
        gates = [part for part in self.parts if part.kind == "gate" and part not in self.on_line]

        def readers(group: list[Part]) -> list[Part]:
            return [gate for gate in gates if {*group} <= {*self.sources[gate]}]

        groups = [
            [x for x in self.sources[gate] if x.kind in ("before", "input")] for gate in gates
        ]
        groups = [group[:MOST_SOURCES] for group in groups if len(group) > 1]
        if groups:
            group = max(groups, key=lambda each: (len(readers(each)), len(each)))
            self._join(group, readers(group))
        for part in list(self.parts):
            while len(self.sources[part]) > MOST_SOURCES:
                off_line = sorted(self.sources[part], key=self.on_line.__contains__)
                self._join(off_line[:2], [part])

    def _join(self, group: list[Part], readers: list[Part]) -> None:
        junction = Part("junction", "", group)
        self.sources[junction] = group
        self.parts.insert(self.parts.index(readers[0]), junction)
        for reader in readers:
            self.sources[reader] = [junction, *(x for x in self.sources[reader] if x not in group)]

    def _rows(self) -> dict[Part, int]:
        """Operations rise from the gates towards a line, or else hang down from the lines."""
        depth: dict[Part, int] = {}
        for part in self.parts:
            if part.kind == "operation" and part not in self.on_line:
                depth[part] = 1 + max((depth.get(x, 0) for x in self.sources[part]), default=0)
        rising = self.on_line | {part for part in self.parts if part.kind == "gate"}
        for part in reversed(self.parts):
            rising.update(self.sources[part] if part in rising else ())
        top = GATES + 1 + max(depth.values(), default=0)
        row = {part: GATES + x if part in rising else top - x for part, x in depth.items()}
        for number, line in enumerate(reversed(self.lines)):
            row |= dict.fromkeys(line, top + number)

        rest = [part for part in self.parts if part not in row]
        starts = [part for part in rest if part.kind == "before"]
        row |= {part: -number for number, part in enumerate(starts)}
        ends = [part for part in rest if part.kind == "after"]
        for end in sorted(ends, key=lambda part: part.state is None):
            own = [row[start] for start in starts if start.state == end.state]
            taken = {row[each] for each in ends if each in row}
            candidates = itertools.chain(own, itertools.count(0, -1))
            row[end] = next(x for x in candidates if x not in taken)
        rows = {"gate": GATES, "junction": 0, "input": min(0, *row.values()) - 1}
        return row | {part: rows[part.kind] for part in rest if part.kind in rows}

    def _left_to_right(self) -> list[Part]:
        """Each part straight after what it needs. The lines come first, from their starts."""
        position = {part: number for number, part in enumerate(self.parts)}
        order: dict[Part, None] = {}
        stack = [*itertools.chain(*self.lines), *self.parts][::-1]
        while stack:
            if waiting := [x for x in self.sources[stack[-1]] if x not in order]:
                stack.append(min(waiting, key=position.__getitem__))
            else:
                order[stack.pop()] = None
        return [part for part in order if part.kind != "after"]

    def _choose_column(self, part: Part) -> int:
        if part.kind == "before":
            return 0
        new = max(self._columns, default=0) + 1
        last = max(self.sources[part], key=self.column.__getitem__, default=None)
        if last is None or last in self.on_line or last.kind in ("before", "junction"):
            return new
        column = self.column[last]
        low, high = sorted([self.row[last], self.row[part]])
        others = [x for x in self._columns[column] if x is not last]
        is_clear = low < high and not any(low <= self.row[x] <= high for x in others)
        is_gate_under = part.kind in ("gate", "junction") and self.row[part] < self.row[last]
        return column if is_clear and not is_gate_under else new


def _cost(path: list[Part]) -> tuple[int, int]:
    return sum(part.kind == "gate" for part in path), len(path)
