"""The base class of recurrent cells."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from ..autograd.creation import get_rng_state, set_rng_state
from ..autograd.graph import Node, next_serial
from ..autograd.mode import mode, no_grad
from ..autograd.nested import in_order, leaves, rebuild, shapes
from ..autograd.provenance import Run, here
from ..autograd.tensor import NoTensor, Tensor, TensorLike, as_tensor
from ..autograd.unrolling import one_step
from ..recurrence import masks
from . import checks
from .module import Module, Parameter, parameters_in

State = TypeVar("State", covariant=True)
PlainState = NoTensor | tuple[TensorLike, ...] | dict[str, Any] | None  # in place of a State


class HasState(Protocol[State]):
    """Tells a type checker that a cell's state is what its `forward` returns."""

    def forward(self, x: Any, state: Any, /) -> State: ...


class _SetByInit:
    """Stands in for an attribute until `Cell.__init__` sets it."""

    def __get__(self, cell: Cell | None, kind: type) -> int:
        if cell is None:
            return self  # type: ignore[return-value]
        raise AttributeError(
            f"{kind.__name__}.__init__ must first call super().__init__(input_size, hidden_size)."
        )


class Cell(Module):
    """One step of a recurrence. Write `forward(x, state) -> state` as the cell's equations.

    `x` is (batch, input_size). With one name in `state_names` the state is a tensor; with several
    it is a tuple; or it is a dict by those names, if `initial_state` gives one. `nn.Recurrent`
    makes a layer of any cell.
    """

    state_names: tuple[str, ...] = ("h",)
    input_size = _SetByInit()
    hidden_size = _SetByInit()

    def __init__(self, input_size: int, hidden_size: int) -> None:
        if isinstance(self.state_names, str):
            raise TypeError(f"state_names is a tuple of names, such as ({self.state_names!r},).")
        self.input_size = checks.size("input_size", input_size)
        self.hidden_size = checks.size("hidden_size", hidden_size)

    def initial_state(self: HasState[State], batch_size: int) -> State:
        """Zeros of shape (batch, hidden_size). Override it for other values or shapes."""
        if TYPE_CHECKING:
            assert isinstance(self, Cell)
        zeros = np.zeros((batch_size, self.hidden_size), cell_dtype(self))
        state: Any = tuple([Tensor.of(Node(zeros)) for _ in self.state_names])
        return state if len(state) > 1 else state[0]

    def step_output(self, x: Tensor, state: Any) -> Tensor:
        """What a layer puts out, given a step's input and its new state: by default the first."""
        return leaves(state)[0]

    def __call__(self: HasState[State], x: TensorLike, state: State | PlainState = None) -> State:
        """One step, from `initial_state` by default. `x` may lack the batch axis."""
        if TYPE_CHECKING:
            assert isinstance(self, Cell)
        x = checks.layer_input(self, x, cell_dtype(self))
        if x.ndim not in (1, 2):
            raise ValueError(
                f"{type(self).__name__} takes one step, (batch, features) or (features,); got "
                f"shape {x.shape}. For a sequence, use a layer: nn.Recurrent, RNN, LSTM or GRU."
            )
        checks.features(self, x, self.input_size)
        batched = x.ndim == 2
        start = starting_state(self, len(x) if batched else 1, x.dtype)
        if state is not None:
            expected = [each.shape if batched else each.shape[1:] for each in leaves(start)]
            given = given_state(self, self.state_names, state, expected, x.dtype)
            start = rebuild(start, given if batched else [each[None] for each in given])
        own_masks = masks.continued(self, state) or masks.inner_masks(id(self))
        since = next_serial()
        end = own_masks.step(_call, self, x if batched else x[None], start)
        if not batched:
            end = rebuild(end, [each[0] for each in leaves(end)])
        masks.hand_on(self, end, own_masks, since)
        return end

    def _step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The cell as a step for `scan`."""
        state = checked_step(self, self.forward, x, state)
        return checked_output(self, x, state), state

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


def _call(cell: Cell, x: Tensor, state: Any) -> Any:
    """A call is a run of one step, unless it is part of a scan's or another cell's step."""
    scope = here.scope

    def step(x: Tensor, state: Any) -> Any:
        return checked_step(cell, partial(Module.__call__, cell), x, state)

    if not mode.recording or any(run.state_names for run, _ in scope.places()):
        return step(x, state)
    run = Run(run_name(cell, cell), scope, cell.state_names, cell=weakref.ref(cell), is_call=True)
    return one_step(step, x, state, run)


def run_name(owner: Module, cell: Cell) -> str:
    return owner._mg_name or type(cell).__name__.removesuffix("Cell") or "Cell"


def cell_dtype(cell: Cell) -> np.dtype:
    """The dtype of a cell's parameters; without any, the one that it was last cast to."""
    for own in vars(cell).values():  # the usual case, without a search
        if type(own) is Parameter and own.dtype.kind == "f":
            return own.dtype
    return next((p.dtype for p in parameters_in(cell) if p.dtype.kind == "f"), cell._mg_dtype)


def starting_state(cell: Cell, batch_size: int, dtype: np.dtype) -> Any:
    """The cell's own initial state, checked and cast."""
    state, count = cell.initial_state(batch_size), len(cell.state_names)
    if is_named := isinstance(state, dict) and state.keys() == {*cell.state_names}:
        state = {name: state[name] for name in cell.state_names}
    members = leaves(state)
    if (
        not (is_named or (isinstance(state, tuple) == (count > 1) and not isinstance(state, dict)))
        or len(members) != count
        or any(getattr(each, "shape", ())[:1] != (batch_size,) for each in members)
    ):
        raise ValueError(
            f"{type(cell).__name__}.initial_state({batch_size}) must give "
            f"{_arrangement(cell.state_names)}, with the batch on axis 0; got {shapes(state)}."
        )
    return rebuild(state, [as_tensor(each, dtype) for each in members])


def given_state(
    owner: Module, names: tuple[str, ...], state: Any, expected: list[Any], dtype: np.dtype
) -> list[Tensor]:
    """The members of a state that the caller gave, checked and cast."""
    several = len(names) > 1
    state = by_position(state, names)
    members = state if isinstance(state, tuple | list) and several else [state]
    if len(members) != len(names) or (isinstance(state, tuple | dict) and not several):
        raise ValueError(
            f"{type(owner).__name__} expects as its state {_arrangement(names)}; "
            f"got {shapes(state)}."
        )
    tensors = [as_tensor(each, dtype) for each in members]
    for name, tensor, shape in zip(names, tensors, expected):
        if tensor.shape != shape:
            raise ValueError(
                f"{type(owner).__name__} expects the state {name} of shape {shape} for this "
                f"input; got {tensor.shape}."
            )
    return tensors


def by_position(state: Any, names: tuple[str, ...]) -> Any:
    """A dict by these names as a tuple, or as its one member. Any other state is left as it is."""
    if not isinstance(state, dict) or state.keys() != {*names}:
        return state
    return tuple(state[name] for name in names) if len(names) > 1 else state[names[0]]


def checked_step(cell: Cell, forward: Callable[[Tensor, Any], Any], x: Tensor, old: Any) -> Any:
    """What a cell's forward returns, if it is a state like the old one."""
    expected = shapes(old)  # the step may change a dict in place
    new = forward(x, old)
    if shapes(new) != expected:
        raise ValueError(
            f"{type(cell).__name__}.forward must return the new state: "
            f"{_arrangement(cell.state_names)}, shaped {expected}; got {shapes(new)}."
        )
    return in_order(new, dict.fromkeys(cell.state_names)) if isinstance(new, dict) else new


def checked_output(cell: Cell, x: Tensor, state: Any) -> Tensor:
    output = cell.step_output(x, state)
    if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{type(cell).__name__}.step_output must return one tensor, with the batch of "
            f"{len(x)} on axis 0; got {shapes(output)}."
        )
    return output


def output_size(cell: Cell, dtype: np.dtype) -> int:
    """The features that a cell puts out. Only a trial can tell, and it leaves no trace."""
    x, state = Tensor(np.ones((1, cell.input_size), dtype)), starting_state(cell, 1, dtype)
    generator = get_rng_state()
    with no_grad(), np.errstate(all="ignore"):
        output = masks.Masks().step(checked_output, cell, x, state)
    set_rng_state(generator)
    return output.shape[-1]


def _arrangement(names: tuple[str, ...]) -> str:
    plain = f"a tuple ({', '.join(names)})" if len(names) > 1 else f"one tensor, {names[0]}"
    return f"{plain} (or a dict, if initial_state gives one)"
