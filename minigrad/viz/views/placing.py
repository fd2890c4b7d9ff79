"""Giving each row of an outline its level, and each box that belongs to no step its column."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..model.outline import Box, Link, Outline, Row, is_cut

Neighbours = dict[Box, list[Box]]
Links = dict[tuple[Box, Box], Link]


def place(outline: Outline) -> None:
    """Arrange an outline, with each cut beside the run that starts from it."""
    cuts = _cuts_before_runs(outline)
    links = {(a.box, b.box): link for (a, b), link in outline.links.items() if a.box not in cuts}
    if outline.is_folded:  # a loop stands to the right of each cell, so no arrow may
        links = {pair: replace(link, is_input=True) for pair, link in links.items()}
    arrange([box for box in outline.boxes if box not in cuts], links)
    for cut, start in cuts.items():
        cell = start.row.cell
        starts_on_the_right = cell and outline.runs_leftwards(cell.loop) and start.is_start
        cut.column = start.column + (1 if starts_on_the_right else -1)
        cut.row.level = start.row.level


def arrange(boxes: list[Box], links: Links) -> None:
    """Set `level` of every row and `column` of every box, so that no two boxes share a spot."""
    sources: Neighbours = defaultdict(list)
    targets: Neighbours = defaultdict(list)
    for source, target in links:
        if source.row is not target.row:
            sources[target].append(source)
            targets[source].append(target)
    _choose_columns(boxes, sources, targets)
    _choose_levels(list(dict.fromkeys(box.row for box in boxes)), sources, targets, links)


def _cuts_before_runs(outline: Outline) -> dict[Box, Box]:
    """Give each run that starts from detached states one cut, in place of one for each tensor."""
    only_starts = {box for box in outline.boxes if is_cut(box) and len(box.row.boxes) == 1}
    only_starts -= {source.box for (source, _), link in outline.links.items() if link.is_input}
    cuts: dict[Box, Box] = {}
    for source, target in [link for link in outline.links if link[0].box in only_starts]:
        cut = cuts.setdefault(target.box, Box(Row(), -1, stages=source.box.stages))
        del outline.links[source, target]
        outline.links[target._replace(box=cut), target] = Link(is_initial=True)
    outline.boxes = [box for box in outline.boxes if box not in only_starts] + list(cuts.values())
    return {cut: start for start, cut in cuts.items()}


def _choose_columns(boxes: list[Box], sources: Neighbours, targets: Neighbours) -> None:
    """A box without a step stands over the middle of its sources, or else under its targets."""
    used = sorted({box.column for box in boxes if box.column >= 0})
    for neighbours, order in [(sources, boxes), (targets, boxes[::-1])]:
        for box in order:
            near = [each.column for each in neighbours[box] if each.column >= 0]
            if box.column < 0 and near:
                between = [column for column in used if min(near) <= column <= max(near)]
                box.column = between[(len(between) - 1) // 2]
    for box in boxes:
        if box.column < 0:
            box.column = used[0] if used else 0


def _choose_levels(
    rows: list[Row],
    sources: Neighbours,
    targets: Neighbours,
    links: Links,
) -> None:
    """Each row goes above its sources. A run may go on from another at the same level."""
    taken: set[tuple[int, int]] = set()
    done: set[Row] = set()
    after_run = {row: row.is_run for row in rows}

    def spots(row: Row, level: int) -> set[tuple[int, int]]:
        columns = [box.column for box in row.boxes.values()]
        return {(level, column) for column in range(min(columns), max(columns) + 1)}

    for row in _sources_first(rows, links):
        for box in row.boxes.values():
            for source in sources[box]:
                if source.row in done:
                    after_run[row] |= after_run[source.row]
                    beside = not links[source, box].is_input and source.row.is_run
                    row.level = max(row.level, source.row.level + (0 if beside else 1))
        while spots(row, row.level) & taken:
            row.level += 1
        taken |= spots(row, row.level)
        done.add(row)

    for row in reversed(rows):  # lift the inputs, and what is made of them, up to their readers
        above = [each.row.level for box in row.boxes.values() for each in targets[box]]
        while not after_run[row] and row.level + 1 < min(above, default=0):
            if spots(row, row.level + 1) & taken:
                break
            taken = (taken - spots(row, row.level)) | spots(row, row.level + 1)
            row.level += 1


def _sources_first(rows: list[Row], links: Links) -> list[Row]:
    """The rows in order of their sources. Where they feed each other, what comes from another
    step does not count."""
    needs: dict[Row, set[Row]] = defaultdict(set)
    needs_now: dict[Row, set[Row]] = defaultdict(set)
    for (source, target), link in links.items():
        if source.row is not target.row:
            needs[target.row].add(source.row)
            needs_now[target.row] |= set() if link.may_be_delayed else {source.row}
    waiting, order = dict.fromkeys(rows), []
    while waiting:
        ready = (x for each in (needs, needs_now) for x in waiting if each[x].isdisjoint(waiting))
        order.append(next(ready, next(iter(waiting))))
        del waiting[order[-1]]
    return order
