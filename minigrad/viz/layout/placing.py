"""Giving each row of an outline its level, and each slot that belongs to no step its column."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...runs.elements import NONE
from ..diagram.outline import Link, Outline, Row, Slot, is_cut

Neighbours = dict[Slot, list[Slot]]
Links = dict[tuple[Slot, Slot], Link]


def place(outline: Outline) -> None:
    """Arrange an outline, with each cut beside the run that starts from it."""
    cuts = _cuts_before_runs(outline)
    asides = _inputs_beside_readers(outline)
    placed_later = cuts | asides
    links = {
        (a.slot, b.slot): x for (a, b), x in outline.links.items() if a.slot not in placed_later
    }
    if outline.is_folded:  # Each cell has its loop on its right, so no run may stand beside it.
        links = {pair: replace(link, is_input=True) for pair, link in links.items()}
    arrange([slot for slot in outline.slots if slot not in placed_later], links)
    for slot, reader in asides.items():
        slot.column, slot.row.level = reader.column, reader.level
    for cut, start in cuts.items():
        cell = start.row.cell
        starts_on_the_right = cell and outline.runs_leftwards(cell.loop) and start.is_start
        cut.column = start.column + (1 if starts_on_the_right else -1)
        cut.row.level = start.row.level


def arrange(slots: list[Slot], links: Links) -> None:
    """Set `level` of every row and `column` of every slot, so that no two slots share a place."""
    sources: Neighbours = defaultdict(list)
    targets: Neighbours = defaultdict(list)
    for source, target in links:
        if source.row is not target.row:
            sources[target].append(source)
            targets[source].append(target)
    _choose_columns(slots, sources, targets)
    _choose_levels(list(dict.fromkeys(slot.row for slot in slots)), sources, targets, links)


def _cuts_before_runs(outline: Outline) -> dict[Slot, Slot]:
    """Give each run that starts from detached states one cut, in place of one for each tensor."""
    only_starts = {slot for slot in outline.slots if is_cut(slot) and len(slot.row.slots) == 1}
    only_starts -= {source.slot for (source, _), link in outline.links.items() if link.is_input}
    cuts: dict[Slot, Slot] = {}
    for source, target in [link for link in outline.links if link[0].slot in only_starts]:
        cut = cuts.setdefault(target.slot, Slot(Row(), -1, stages=source.slot.stages))
        del outline.links[source, target]
        outline.links[target._replace(slot=cut), target] = Link(is_initial=True)
    outline.slots = [slot for slot in outline.slots if slot not in only_starts]
    outline.slots += cuts.values()
    return {cut: start for start, cut in cuts.items()}


def _inputs_beside_readers(outline: Outline) -> dict[Slot, Slot]:
    """Move some inputs, such as targets, beside their readers, and return each with its reader.

    They are those that one stage of their step reads, and that would have to pass other rows on
    their way up to it.
    """
    sources: dict[Row, set[Row]] = defaultdict(set)  # within a step, as are the readers
    readers: dict[Slot, set[Slot]] = defaultdict(set)
    feeding_later: set[Row] = set()
    for (source, target), link in outline.links.items():
        if link.may_be_delayed:
            feeding_later.add(source.slot.row)
        else:
            sources[target.slot.row].add(source.slot.row)
            readers[source.slot].add(target.slot)
    fed = {target.slot.row for _, target in outline.links}
    inputs = {slot.row: None for slot in outline.slots if slot.stages and slot.row not in fed}
    asides: dict[Slot, Slot] = {}
    for row in inputs:
        pairs = {slot: reader for slot in row.slots.values() for reader in readers[slot]}
        reading_rows = {reader.row for slot in pairs for reader in readers[slot]}
        if len(reading_rows) != 1 or any(len(readers[slot]) != 1 for slot in row.slots.values()):
            continue
        (reading_row,) = reading_rows
        is_free = not reading_row.cell and all(x.row is not reading_row for x in asides.values())
        is_in_step = all(slot.column in (reader.column, NONE) for slot, reader in pairs.items())
        if is_free and is_in_step and not sources[reading_row] <= inputs.keys():
            asides |= pairs
            for slot in pairs:
                slot.shift = 0.5 if row in feeding_later else -0.5
    return asides


def _choose_columns(slots: list[Slot], sources: Neighbours, targets: Neighbours) -> None:
    """A slot without a step stands over the middle of its sources, or else under its targets."""
    used = sorted({slot.column for slot in slots if slot.column >= 0})
    for neighbours, order in [(sources, slots), (targets, slots[::-1])]:
        for slot in order:
            near = [each.column for each in neighbours[slot] if each.column >= 0]
            if slot.column < 0 and near:
                between = [column for column in used if min(near) <= column <= max(near)]
                slot.column = between[(len(between) - 1) // 2]
    for slot in slots:
        if slot.column < 0:
            slot.column = used[0] if used else 0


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

    def places(row: Row, level: int) -> set[tuple[int, int]]:
        columns = [slot.column for slot in row.slots.values()]
        return {(level, column) for column in range(min(columns), max(columns) + 1)}

    for row in _sources_first(rows, links):
        for slot in row.slots.values():
            for source in sources[slot]:
                if source.row in done:
                    after_run[row] |= after_run[source.row]
                    beside = not links[source, slot].is_input and source.row.is_run
                    row.level = max(row.level, source.row.level + (0 if beside else 1))
        while places(row, row.level) & taken:
            row.level += 1
        taken |= places(row, row.level)
        done.add(row)

    for row in reversed(rows):  # lift the inputs, and what is made of them, up to their readers
        above = [each.row.level for slot in row.slots.values() for each in targets[slot]]
        while not after_run[row] and row.level + 1 < min(above, default=0):
            if places(row, row.level + 1) & taken:
                break
            taken = (taken - places(row, row.level)) | places(row, row.level + 1)
            row.level += 1


def _sources_first(rows: list[Row], links: Links) -> list[Row]:
    """The rows, each after its sources. To break a cycle, links from other steps are ignored."""
    needs: dict[Row, set[Row]] = defaultdict(set)
    needs_now: dict[Row, set[Row]] = defaultdict(set)
    for (source, target), link in links.items():
        if source.row is not target.row:
            needs[target.row].add(source.row)
            if not link.may_be_delayed:
                needs_now[target.row].add(source.row)
    waiting, order = dict.fromkeys(rows), []
    while waiting:
        ready = (x for each in (needs, needs_now) for x in waiting if each[x].isdisjoint(waiting))
        order.append(next(ready, next(iter(waiting))))
        del waiting[order[-1]]
    return order
