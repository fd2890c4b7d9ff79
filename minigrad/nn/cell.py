"""The base class of recurrent cells."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from ..autograd.core import Node, mode, next_serial
from ..autograd.creation import get_rng_state, set_rng_state
from ..autograd.listening import listener
from ..autograd.mode import no_grad
from ..autograd.nested import leaves, rebuild, shapes
from ..autograd.provenance import Run, is_in_step
from ..autograd.tensor import NoTensor, Tensor, TensorLike, as_tensor
from ..recurrence import masks
from ..recurrence.states import arrangement, checked, checked_member, members_by_name
from ..recurrence.unrolling import one_step
from . import checks
from .module import Module, Parameter, parameters_in

State = TypeVar("State", covariant=True)
# What a caller may pass in place of a cell's own type of state.
PlainState = NoTensor | tuple[TensorLike, ...] | dict[str, Any] | None


class HasState(Protocol[State]):
    """Tells a type checker that a cell's state is what its `forward` returns."""

    def forward(self, x: Any, state: Any, /) -> State: ...


class _SetByInit:
    """Raises a helpful error if an attribute is read before `Cell.__init__` has set it."""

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
        """The state at the start of a sequence: by default, zeros of shape (batch, hidden_size).

        Override it for other values, which may be learnt, or other shapes with the batch first.
        """
        if TYPE_CHECKING:
            assert isinstance(self, Cell)
        zeros = np.zeros((batch_size, self.hidden_size), cell_dtype(self))
        state: Any = tuple([Tensor.of(Node(zeros)) for _ in self.state_names])
        return state if len(state) > 1 else state[0]

    def step_output(self, x: Tensor, state: Any) -> Tensor:
        """A layer's output, given a step's input and new state: by default, the first state.

        Override it to output another tensor, with the batch on axis 0. Only layers use it: calling
        the cell itself gives the state alone.
        """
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
            shaped = [each.shape if batched else each.shape[1:] for each in leaves(start)]
            given = given_state(self, self.state_names, state, shaped, x.dtype)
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
        if mode.tracer:
            listener().on_call(self.forward)
            listener().on_call(self.step_output)
        state = checked_step(self, self.forward, x, state)
        return checked_output(self, x, state), state

    def extra_repr(self) -> str:
        """The input size and the hidden size."""
        return f"{self.input_size}, {self.hidden_size}"


def _call(cell: Cell, x: Tensor, state: Any) -> Any:
    """Run one step of a cell. Outside any scan or other cell, label it as a run for pictures."""
    scope = mode.scope

    def step(x: Tensor, state: Any) -> Any:
        return checked_step(cell, partial(Module.__call__, cell), x, state)

    if not mode.recording or is_in_step():
        return step(x, state)
    run = Run(run_name(cell, cell), scope, cell.state_names, cell=weakref.ref(cell), is_call=True)
    return one_step(step, x, state, run)


def run_name(owner: Module, cell: Cell) -> str:
    """The label of a run in pictures: the owner's attribute name, or else one such as "LSTM"."""
    return owner._mg_name or type(cell).__name__.removesuffix("Cell") or "Cell"


def cell_dtype(cell: Cell) -> np.dtype:
    """The dtype of a cell's parameters; without any, the one that it was last cast to."""
    for own in vars(cell).values():  # Usually it has a parameter of its own, so try those first.
        if type(own) is Parameter and own.dtype.kind == "f":
            return own.dtype
    return next((p.dtype for p in parameters_in(cell) if p.dtype.kind == "f"), cell._mg_dtype)


def starting_state(cell: Cell, batch_size: int, dtype: np.dtype) -> Any:
    """The cell's own initial state, checked and cast."""
    listener().on_call(cell.initial_state)
    state, names = cell.initial_state(batch_size), cell.state_names
    rule = f"{type(cell).__name__}.initial_state({batch_size}) must give"
    members = members_by_name(state, names, rule)
    has_batch = all(getattr(each, "shape", ())[:1] == (batch_size,) for each in members)
    if not has_batch or isinstance(state, list):
        raise ValueError(
            f"{rule} {arrangement(names)}, with the batch on axis 0; got {shapes(state)}."
        )
    tensors = [as_tensor(each, dtype) for each in members]
    return dict(zip(names, tensors)) if isinstance(state, dict) else rebuild(state, tensors)


def given_state(
    owner: Module, names: tuple[str, ...], state: Any, shaped: list[Any], dtype: np.dtype
) -> list[Tensor]:
    """The members of a state that the caller gave, with these shapes and this dtype."""
    who = type(owner).__name__
    members = members_by_name(state, names, f"{who} expects as its state")
    return [checked_member(*each, dtype, who) for each in zip(members, names, shaped)]


def checked_step(cell: Cell, forward: Callable[[Tensor, Any], Any], x: Tensor, old: Any) -> Any:
    """What a cell's forward returns, if it is a state like the old one."""
    expected = shapes(old)  # They are taken first, since the step may change a dict in place.
    rule = _rule_for_forward(type(cell).__name__, *cell.state_names)
    return checked(forward(x, old), expected, rule)


@cache
def _rule_for_forward(cell: str, *names: str) -> str:
    return f"{cell}.forward must return the new state, as {arrangement(names)}"


def checked_output(cell: Cell, x: Tensor, state: Any) -> Tensor:
    """What a cell's `step_output` returns, if it is one tensor with the batch on axis 0."""
    output = cell.step_output(x, state)
    if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{type(cell).__name__}.step_output must return one tensor, with the batch of "
            f"{len(x)} on axis 0; got {shapes(output)}."
        )
    return output


def output_size(cell: Cell, dtype: np.dtype) -> int:
    """The number of features that a cell outputs, found by a trial call of `step_output`.

    The trial records no graph, and leaves the random generator as it was.
    """
    x, state = Tensor(np.ones((1, cell.input_size), dtype)), starting_state(cell, 1, dtype)
    generator = get_rng_state()
    with no_grad(), np.errstate(all="ignore"):
        output = masks.Masks().step(checked_output, cell, x, state)
    set_rng_state(generator)
    return output.shape[-1]
