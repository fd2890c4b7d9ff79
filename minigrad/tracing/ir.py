"""The intermediate representation of programs. It is immutable, and has types but no data.

A `Var` is a value and the operation that makes it, as a node is in a graph. A `Loop` says which
variables are a step's inputs, states and outputs. A traced step is a `Loop`, and so is its backward
pass. A compiler pass is a function from one `Loop` to another.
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
    """`functools.cached_property` without a lock.

    Before Python 3.12 the standard one has a lock, which a forked child may find held for ever.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self.compute = compute

    def __get__(self, owner: Any, kind: type) -> Result:
        return vars(owner).setdefault(self.compute.__name__, self.compute(owner))


class Type(NamedTuple):
    """A shape and a dtype. In symbolic tracing, it takes the place of a node's array."""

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
    """A value in a program: the result of a primitive, or an input if it has no primitive."""

    type: Type
    primitive: Primitive | None = None
    inputs: tuple[Var, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    scope: Scope = field(default=Scope())  # where in the model the tracer saw the operation
    is_recorded: bool = True  # False if the operation ran under `no_grad`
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
        """The names of the settings that contain a `Size`."""
        ones = collections.defaultdict[Size, int](lambda: 1)
        found = [key for key in ("shape", "key", "keys") if key in self.params]
        return tuple(
            key for key in found if with_numbers(self.params[key], ones) != self.params[key]
        )

    def params_for(self, sizes: Sizes) -> Mapping[str, Any]:
        """The settings, with each `Size` replaced by its value."""
        if not self.open_params:
            return self.params
        return {**self.params, **{x: with_numbers(self.params[x], sizes) for x in self.open_params}}


Vars = tuple[Var, ...]

CONSTANT = Primitive(
    "constant", lambda value: np.asarray(value), shape_rule=lambda value: ShapeInfo((), ())
)


def constant(number: Any, dtype: np.dtype) -> Var:
    return Var(Type((), dtype), CONSTANT, (), {"value": dtype.type(number)})


def operation(primitive: Primitive, *inputs: Var, **params: Any) -> Var:
    """The variable for a primitive applied to these inputs."""
    return Var(result_type(primitive, [x.type for x in inputs], params), primitive, inputs, params)


@np.errstate(all="ignore")
def result_type(primitive: Primitive, types: Sequence[Type], params: Mapping[str, Any]) -> Type:
    """Infer the type of an operation's result.

    The shape comes from the primitive's shape rule. The dtype is found by running the primitive on
    operands of one element each.
    """
    if "type" in params:  # A loop and its outputs have no shape rule, and carry their type.
        return params["type"]
    assert primitive.shape_rule
    shape = primitive.shape_rule(*[each.shape for each in types], **params).shape
    if primitive.effect is Effect.VIEWS or "shape" in params:
        return Type(shape, types[0].dtype)
    # Floats are filled with 1, so that no matrix is singular, and integers with 0, a valid index.
    singles = [np.full([1] * len(shape), dtype.kind == "f", dtype) for shape, dtype in types]
    return Type(shape, np.asarray(primitive.forward(*singles, **params)).dtype)


def operations_behind(outputs: Iterable[Var], inputs: Iterable[Var] = ()) -> Vars:
    """The operations that compute the outputs from the inputs, in topological order."""
    seen, found, pending = set(inputs), [], list(outputs)
    while pending:
        var = pending.pop()
        if var.primitive and var not in seen:
            seen.add(var)
            found.append(var)
            pending += var.inputs
    return tuple(sorted(found, key=lambda var: var.serial))


def rewritten(operations: Iterable[Var], rule: Callable[[Var, Vars], Var | None]) -> dict[Var, Var]:
    """Map each operation to its replacement, which reads the replacements of its inputs.

    `rule(old, new_inputs)` gives the replacement, or None for a plain copy.
    """
    new: dict[Var, Var] = {}
    for old in operations:
        inputs = tuple(new.get(x, x) for x in old.inputs)
        new[old] = rule(old, inputs) or replace(old, inputs=inputs)
    return new


class Level(IntEnum):
    """What a value depends on, which decides how early it can be computed."""

    FIXED = 0  # It depends only on weights and constants.
    INPUT = 1  # It also depends on this step's input.
    STATE = 2  # It also depends on the previous step.


@dataclass(frozen=True, eq=False)
class Loop:
    """One step of a loop, with its inputs and outputs grouped by role."""

    fixed: Vars  # inputs that are the same at every step
    sequences: Vars  # inputs with a value for each step
    state: Vars  # inputs from the step before
    next: Vars  # outputs that become the state
    stacked: Vars  # outputs that are kept for each step
    summed: Vars = ()  # outputs that are added up over the steps
    # The sequence that marks the real steps, if there is one. Where it is false, a row keeps its
    # state, has 0 for the outputs that the user sees, and adds nothing to the sums.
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
        # `with_numbers` looks up each size that it meets, which adds that size to this dict.
        asked = collections.defaultdict[Size, int](lambda: 1)
        for var in self.inputs + self.operations:
            with_numbers((var.shape, *(var.params[key] for key in var.open_params)), asked)
        return set(asked)

    def rewritten(self, rule: Callable[[Var, Vars], Var | None]) -> Loop:
        """A copy of the loop with `rule` applied to each operation, as in `rewritten`."""

        def keeping_names(old: Var, inputs: Vars) -> Var:
            copy = replace(old, inputs=inputs)
            found = rule(old, inputs) or copy
            # A variable that the rule has just made takes over the old name, for listings.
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
        operands = [values[x] for x in var.inputs]
        values[var] = np.asarray(var.primitive.forward(*operands, **var.params_for(sizes)))
