"""A loop as text for people to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..tracing.ir import CONSTANT, Loop, Var, Vars


def listing(title: str, loop: Loop, stages: Mapping[str, Vars], same: Mapping[Var, Var]) -> str:
    """The loop's inputs, its operations stage by stage, and its outputs.

    `same` maps a stage's batched variables to the loop's own, so that they share a name.
    """
    lines = [title]
    names: dict[Var, str] = {}

    def name(var: Var) -> str:
        var = same.get(var, var)
        if var.primitive is CONSTANT:
            return f"{var.params['value']:g}"
        if var not in names:
            text = var.name or f"%{len(names)}"
            while text in names.values():
                text += "'"
            names[var] = text
        return names[var]

    def list_variables(heading: str, variables: Iterable[Var]) -> None:
        if listed := ", ".join(map(name, dict.fromkeys(variables))):
            lines.append(f"  {heading}: {listed}")

    def list_stage(heading: str, operations: Vars) -> None:
        shown = [var for var in operations if var.primitive is not CONSTANT]
        if shown:
            lines.append(f"  {heading}:")
        for var in shown:
            assert var.primitive
            settings = [f"{key}={_setting(x)}" for key, x in var.params.items()]
            call = f"{var.primitive.name}({', '.join([*map(name, var.inputs), *settings])})"
            shape = "×".join(map(str, var.shape)) or "scalar"
            lines.append(f"    {f'{name(var)} = {call}':<56} # {shape}")

    read = {*loop.outputs, *(x for var in loop.operations for x in var.inputs)}
    list_variables("fixed", [var for var in loop.fixed if var in read])
    list_variables("inputs", loop.sequences)
    list_variables("state", loop.state)
    for heading, operations in stages.items():
        list_stage(heading, operations)
    list_variables("next state", loop.next)
    list_variables("kept for each step", loop.stacked)
    list_variables("summed", loop.summed)
    return "\n".join(lines)


def _setting(value: Any) -> str:
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return ":".join("" if each is None else str(each) for each in bounds).removesuffix(":")
    if type(value) is tuple:
        return f"[{', '.join(map(_setting, value))}]"
    return "..." if value is ... else str(value)
