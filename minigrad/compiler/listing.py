"""A schedule as text for people to read."""

from __future__ import annotations

from typing import Any

from ..autograd.graph import Node
from .schedule import Schedule

STAGES = {
    "once": "once",
    "before": "before the loop, many steps in one call",
    "step": "at each step",
    "after": "after the loop, many steps in one call",
    "last": "at the end",
}


def listing(title: str, schedule: Schedule) -> str:
    loop = schedule.loop
    names: dict[Node, str] = {}

    def name(node: Node) -> str:
        if node in schedule.constants and not node.value.ndim:
            return f"{node.value:g}"
        if node not in names:
            text = node.name or f"%{len(names)}"
            while text in names.values():
                text += "'"
            names[node] = text
        return names[node]

    def listed(nodes: Any) -> str:
        return ", ".join(map(name, nodes))

    lines = [title]
    ends = {"fixed": loop.fixed, "inputs": loop.sequences, "state": loop.state}
    lines += [f"  {part}: {listed(nodes)}" for part, nodes in ends.items() if nodes]
    for stage, heading in STAGES.items():
        lines += [f"  {heading}:"] * bool(getattr(schedule, stage))
        for node in getattr(schedule, stage):
            settings = [f"{key}={_setting(value)}" for key, value in node.params.items()]
            call = f"{node.primitive.name}({', '.join([listed(node.inputs), *settings])})"
            shape = "×".join(map(str, node.value.shape)) or "scalar"
            lines.append(f"    {f'{name(node)} = {call}':<56} # {shape}")
    kept = list(dict.fromkeys(loop.stacked))
    ends = {"next state": loop.next, "kept for each step": kept, "summed": loop.summed}
    lines += [f"  {part}: {listed(nodes)}" for part, nodes in ends.items() if nodes]
    return "\n".join(lines)


def _setting(value: Any) -> str:
    if isinstance(value, slice):
        bounds = [value.start, value.stop] + [value.step] * (value.step is not None)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_setting, value))}]"
    return "..." if value is ... else str(value)
