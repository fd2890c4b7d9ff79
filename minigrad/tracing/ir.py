"""The one form of a program. It has shapes and dtypes but no data, and never changes.

A `Var` is a value and the operation that makes it, as a node is in a graph. A `Loop` says which of
them are a step's inputs, states and outputs. A traced step is a `Loop`, and so is its backward
pass. A compiler's pass is a function from one `Loop` to the next.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..autograd.core import Effect, Primitive, Scope
from ..autograd.shape_rules import Shape, ShapeInfo
from .sizes import Size, Sizes, typical_size, with_numbers

Result = TypeVar("Result")


class cached_property(Generic[Result]):
    """That of `functools` has a lock before Python 3.12, which a forked child may find held."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self.compute = compute

    def __get__(self, owner: Any, kind: type) -> Result:
        return vars(owner).setdefault(self.compute.__name__, self.compute(owner))


class Type(NamedTuple):
    """A shape and a dtype. It can stand for the value of a node that has no numbers."""

    shape: Shape  # of any rank, in integers and `Size`s
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, in a typical call."""
        return typical_size(self.shape)


@dataclass(frozen=True, eq=False)
class Var:
    """A value: the result of a primitive on other values, or without one an input."""

    type: Type
    primitive: Primitive | None = None
    inputs: tuple[Var, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    scope: Scope = field(default=Scope())  # where in the model the tracer saw the operation
    is_recorded: bool = True  # False if that was under `no_grad`
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @cached_property
    def shape(self) -> Shape:
        return self.type.shape

    @cached_property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @cached_property
    def size(self) -> int:
        return self.type.size

    @cached_property
    def open_params(self) -> tuple[str, ...]:
        """The settings that hold a `Size`."""
        ones = collections.defaultdict[Size, int](lambda: 1)
        found = [key for key in ("shape", "key", "keys") if key in self.params]
        return tuple(
            key for key in found if with_numbers(self.params[key], ones) != self.params[key]
        )

    def params_for(self, sizes: Sizes) -> Mapping[str, Any]:
        return {**self.params, **{x: with_numbers(self.params[x], sizes) for x in self.open_params}}


Vars = tuple[Var, ...]

CONSTANT = Primitive(
    "constant", lambda value: np.asarray(value), shape_rule=lambda value: ShapeInfo((), ())
)


def constant(number: Any, dtype: np.dtype) -> Var:
    return Var(Type((), dtype), CONSTANT, (), {"value": dtype.type(number)})


def operation(primitive: Primitive, *inputs: Var, **params: Any) -> Var:
    return Var(result_type(primitive, [x.type for x in inputs], params), primitive, inputs, params)


@np.errstate(all="ignore")
def result_type(primitive: Primitive, types: Sequence[Type], params: Mapping[str, Any]) -> Type:
    """The shape is the shape rule's. The dtype is what NumPy gives for operands of one element."""
    if "type" in params:  # A loop, or one of its results, says so itself.
        return params["type"]
    assert primitive.shape_rule
    shape = primitive.shape_rule(*[each.shape for each in types], **params).shape
    if primitive.effect is Effect.VIEWS or "shape" in params:
        return Type(shape, types[0].dtype)
    # A float is 1, so that a matrix is not singular. An integer is 0, which is a valid id.
    singles = [np.full([1] * len(shape), dtype.kind == "f", dtype) for shape, dtype in types]
    return Type(shape, np.asarray(primitive.forward(*singles, **params)).dtype)


def operations_behind(outputs: Iterable[Var], inputs: Iterable[Var] = ()) -> Vars:
    """What must be computed to get from the inputs to the outputs, in order."""
    seen, found, pending = set(inputs), [], list(outputs)
    while pending:
        var = pending.pop()
        if var.primitive and var not in seen:
            seen.add(var)
            found.append(var)
            pending += var.inputs
    return tuple(sorted(found, key=lambda var: var.serial))


def rewritten(operations: Iterable[Var], rule: Callable[[Var, Vars], Var | None]) -> dict[Var, Var]:
    """A copy of each operation, or the replacement that `rule(old, new_inputs)` gives for it."""
    new: dict[Var, Var] = {}
    for old in operations:
        inputs = tuple(new.get(x, x) for x in old.inputs)
        new[old] = rule(old, inputs) or replace(old, inputs=inputs)
    return new


class Level(IntEnum):
    """What a value depends on, which decides how early it can be computed."""

    FIXED = 0  # parameters and constants alone
    INPUT = 1  # this step's input too
    STATE = 2  # the step before


@dataclass(frozen=True, eq=False)
class Loop:
    """One step of a loop, with its inputs and outputs grouped by role."""

    fixed: Vars  # inputs that are the same at every step
    sequences: Vars  # inputs with a value for each step
    state: Vars  # inputs from the step before
    next: Vars  # outputs that become the state
    stacked: Vars  # outputs that are kept for each step
    summed: Vars = ()  # outputs that are added up over the steps
    # One of the sequences, if it is a mask: where that is false, a row hands its state on as it
    # is, has 0 for the outputs that matter, and adds nothing to a sum.
    mask: Var | None = None

    @property
    def inputs(self) -> Vars:
        return self.fixed + self.sequences + self.state

    @property
    def outputs(self) -> Vars:
        return self.next + self.stacked + self.summed

    @cached_property
    def operations(self) -> Vars:
        return operations_behind(self.outputs, self.inputs)

    @cached_property
    def levels(self) -> Mapping[Var, Level]:
        levels = dict.fromkeys(self.fixed, Level.FIXED)
        levels |= dict.fromkeys(self.sequences, Level.INPUT)
        levels |= dict.fromkeys(self.state, Level.STATE)
        for var in self.operations:
            levels[var] = max((levels[x] for x in var.inputs), default=Level.FIXED)
        return levels

    @cached_property
    def sizes(self) -> set[Size]:
        """The sizes that a call must supply."""
        asked = collections.defaultdict[Size, int](lambda: 1)
        for var in self.inputs + self.operations:
            with_numbers((var.shape, *(var.params[key] for key in var.open_params)), asked)
        return set(asked)

    def rewritten(self, rule: Callable[[Var, Vars], Var | None]) -> Loop:
        """A copy with its operations `rewritten`."""

        def keeping_names(old: Var, inputs: Vars) -> Var:
            copy = replace(old, inputs=inputs)
            found = rule(old, inputs) or copy
            is_fresh = found.serial > copy.serial
            return replace(found, name=old.name) if is_fresh and old.name else found

        new = rewritten(self.operations, keeping_names)
        next_state, stacked, summed = (
            tuple(new.get(x, x) for x in part) for part in (self.next, self.stacked, self.summed)
        )
        return replace(self, next=next_state, stacked=stacked, summed=summed)


def evaluate(operations: Iterable[Var], values: dict[Var, np.ndarray], sizes: Sizes) -> None:
    """Compute operations with NumPy, and add them to `values`."""
    for var in operations:
        assert var.primitive
        params = var.params_for(sizes) if var.open_params else var.params
        values[var] = np.asarray(var.primitive.forward(*[values[x] for x in var.inputs], **params))
