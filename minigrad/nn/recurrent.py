"""Recurrent layers: any cell, stacked and run in one direction or both."""

from __future__ import annotations

import re
import warnings
from contextvars import ContextVar
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .. import backends
from ..autograd import ops
from ..autograd.arrays import plain_array
from ..autograd.core import next_serial
from ..autograd.listening import listener
from ..autograd.nested import leaves, rebuild
from ..autograd.tensor import Tensor, TensorLike, as_tensor
from ..backends import Backend
from ..recurrence import masks, padding
from ..recurrence.scanning import Plan, run_steps
from ..recurrence.states import members_by_name
from . import checks
from .cell import (
    Cell,
    HasState,
    PlainState,
    cell_dtype,
    given_state,
    output_size,
    run_name,
    starting_state,
)
from .cells import GRUCell, LSTMCell, Nonlinearity, RNNCell, Variant
from .layers import Dropout
from .module import Module, Parameter, cast

if TYPE_CHECKING:
    from typing_extensions import Unpack

State = TypeVar("State")

QUALIFIED = re.compile(r"(.+)_l(0|[1-9][0-9]*)(_reverse)?")  # a parameter's name in a layer
CELL_OPTIONS = ("bias", "nonlinearity", "forget_bias", "variant", "recurrent_dropout")

# `truncated` puts a list here, to which each layer that runs adds itself and its input's shape.
observed: ContextVar[list[tuple[Recurrent, Any]] | None] = ContextVar("observed", default=None)


class Recurrent(Module, Generic[State]):
    """A layer made of `cell_class(input_size, hidden_size, **cell_options)`. See `forward`.

    - `num_layers` stacks layers, each of which reads the outputs of the one below.
    - `bidirectional` adds to each layer a cell that starts from the end of the sequence.
    - `dropout` acts on the outputs of each layer but the top one, with a new mask at each step.
    - `dtype` is float32, the default, or float64. Inputs are cast to it.

    `cells` lists the cells in the order layer 0, layer 0 reversed, layer 1 and so on. Parameters
    and buffers are named as in PyTorch: the cell's name for one, then `_l0`, `_l0_reverse`, `_l1`.
    """

    _mg_backend: Backend | None = None  # set by `compile`
    # A tensor among the cell options is not saved here, since a cell that keeps it saves it.
    _mg_buffers = {"cell_options": False}  # noqa: RUF012

    def __init__(
        self,
        cell_class: type[HasState[State]],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        **cell_options: Any,
    ) -> None:
        if not (isinstance(cell_class, type) and issubclass(cell_class, Cell)):
            raise TypeError(
                "Recurrent takes a subclass of nn.Cell, as in nn.Recurrent(MyCell, 3, 8); "
                f"got {cell_class!r}."
            )
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers = checks.size("num_layers", num_layers)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = checks.probability("dropout", dropout)
        if dropout and num_layers == 1:
            warnings.warn(
                "dropout acts between layers, so with one layer it does nothing. Use "
                "num_layers=2, or nn.Dropout on the outputs.",
                stacklevel=2 if type(self) is Recurrent else 3,
            )
        self.cell_options = cell_options
        self.cells: list[Cell] = []
        dtype = checks.float_dtype(dtype)
        token = checks.default_dtype.set(dtype)  # so that weights are drawn in it, not cast to it
        try:
            for _ in range(num_layers):
                cells = [
                    cast(cell_class(input_size, hidden_size, **cell_options), dtype)
                    for _ in self._directions
                ]
                self.cells += cells
                input_size = sum(output_size(cell, dtype) for cell in cells)
        finally:
            checks.default_dtype.reset(token)

    @property
    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    def forward(
        self,
        x: TensorLike,
        state: State | PlainState = None,
        lengths: TensorLike | None = None,
        *,
        mask: TensorLike | None = None,
        reset: TensorLike | None = None,
    ) -> tuple[Tensor, State]:
        """Return the last layer's output at every step, and every cell's final state.

        `x` is (time, batch, features), (batch, time, features) if `batch_first`, or unbatched
        (time, features). The outputs have the same layout, with the forward direction's features
        first. Each member of the state is (layers × directions, batch, ...), or a tuple with a
        tensor for each cell if their shapes differ. Pass it back in to continue a sequence.

        `mask` and `reset` are booleans, shaped like `x` without its features.

        - Where `mask` is false, a row keeps its state and outputs 0, and even NaN in `x` has no
          effect. So summarise a padded sequence by its final state, not by `outputs[-1]`.
        - `lengths` masks each row after its own number of steps, which may be 0.
        - Where `reset` is true, even at a masked step, a new sequence starts from the cell's
          `initial_state`, and no gradient passes between the two. `state` starts the piece that
          runs first, which in reverse is the last one.

        A call with no real step gives the weights gradients of 0. If the cell makes NaN of an input
        of zeros, that call is left out of pictures and `history`.
        """
        x = self._checked_input(x)
        if self._mg_backend is None:
            return Recurrent._run(self, x, state, lengths, mask, reset)
        # Pass lists as arrays. The compiler would take each number in a list for a fixed setting,
        # and compile again whenever one changed.
        arrays = [plain_array(a) if type(a) in (list, tuple) else a for a in (lengths, mask, reset)]
        return backends.door.layer(Recurrent._run, self._mg_backend, self, x, state, *arrays)

    def _run(self, x: Tensor, state: Any, lengths: Any, mask: Any, reset: Any) -> Any:
        """Run the layers under the sequence's dropout masks, which the final state carries on."""
        mask, reset = self._by_time("mask", mask, x), self._by_time("reset", reset, x)
        own_masks, since = masks.continued(self, state) or masks.Masks(), next_serial()
        outputs, final = own_masks.step(self._run_layers, x, state, lengths, mask, reset)
        masks.hand_on(self, final, own_masks, since)
        return outputs, final

    def _by_time(self, name: str, flags: Any, x: Tensor) -> np.ndarray | None:
        """`mask` or `reset` as (time, batch)."""
        if flags is None:
            return None
        axes = "(batch, time)" if self.batch_first else "(time, batch)"
        axes = axes if x.ndim == 3 else "(time,)"
        array = listener().on_arrays(padding.flags, name, flags, x.shape[:-1], axes)
        if x.ndim == 2:
            return array[:, None]
        return array.T if self.batch_first else array

    def _run_layers(self, x: Tensor, state: Any, lengths: Any, mask: Any, reset: Any) -> Any:
        """Scan each cell along the outputs of the layer below it."""
        if (log := observed.get()) is not None:
            log.append((self, x.shape))
        batched = x.ndim == 3
        if not batched:
            x = x[:, None]
            lengths = None if lengths is None else as_tensor(lengths).reshape(-1)
        elif self.batch_first:
            x = x.swapaxes(0, 1)

        fresh = [starting_state(cell, x.shape[1], x.dtype) for cell in self.cells]
        starts = fresh if state is None else self._given_states(state, fresh, batched)
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = Dropout(self.dropout)(x)
            outputs = []
            for reverse in self._directions:
                number = len(finals)
                cell = self.cells[number]
                plan = Plan(
                    name=self._run_name(layer, reverse),
                    state_names=cell.state_names,
                    reverse=reverse,
                    backend=self._mg_backend,
                    lengths=lengths,
                    mask=mask,
                    reset=reset,
                    fresh=fresh[number],
                    # A later call cannot continue the runs of a bidirectional layer.
                    cell=None if self.bidirectional else cell,
                )
                step = MethodType(Cell._step, cell)  # even if the cell has a `_step` of its own
                output, final = run_steps(step, x, starts[number], plan)
                outputs.append(output)
                finals.append(leaves(final))
            x = ops.concatenate(outputs, -1) if self.bidirectional else outputs[0]

        members = [_gathered(member, batched) for member in zip(*finals)]
        if not batched:
            x = x[:, 0]
        elif self.batch_first:
            x = x.swapaxes(0, 1)
        return x, rebuild(starts[0], members)

    def _run_name(self, layer: int, reverse: bool) -> str:
        name = run_name(self, self.cells[0]) + (f" layer {layer}" if self.num_layers > 1 else "")
        return f"{name} reverse" if reverse else name

    def _checked_input(self, x: Any) -> Tensor:
        x = checks.layer_input(self, x, cell_dtype(self.cells[0]))
        if x.ndim not in (2, 3):
            axes = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"{type(self).__name__} expects a sequence of shape ({axes}, {self.input_size}), "
                f"or (time, {self.input_size}) without a batch; got {x.shape}."
            )
        checks.features(self, x, self.input_size)
        return x

    def _given_states(self, state: Any, own: list[Any], batched: bool) -> list[Any]:
        """Each cell's part of the given state, arranged like its `own`."""
        names = self.cells[0].state_names
        members = members_by_name(state, names, f"{type(self).__name__} expects as its state")
        parts = [
            self._parts(name, member, like, batched)
            for name, member, like in zip(names, members, zip(*map(leaves, own)))
        ]
        return [rebuild(own[0], part) for part in zip(*parts)]

    def _parts(
        self, name: str, member: Any, like: tuple[Tensor, ...], batched: bool
    ) -> list[Tensor]:
        """The reverse of `_gathered`: a tensor for each cell, checked against that in `like`."""
        expected = [each.shape if batched else each.shape[1:] for each in like]
        if len(set(expected)) == 1:
            shape = (len(like), *expected[0])
            (whole,) = given_state(self, (name,), member, [shape], like[0].dtype)
            parts = [whole[number] for number in range(len(like))]
        else:
            labels = tuple(f"{name}[{number}]" for number in range(len(like)))
            parts = given_state(self, labels, member, expected, like[0].dtype)
        return parts if batched else [each[None] for each in parts]

    def _mg_qualified(self, member: str, parameter: str) -> str:
        if not member.startswith("cells."):
            return super()._mg_qualified(member, parameter)
        layer, reverse = divmod(int(member.removeprefix("cells.")), len(self._directions))
        return f"{parameter}_l{layer}_reverse" if reverse else f"{parameter}_l{layer}"

    def _locate(self, name: str) -> tuple[Cell, str] | None:
        """For a name such as `weight_hh_l0`, the cell that has the tensor and its name there."""
        if (match := QUALIFIED.fullmatch(name)) and (cells := vars(self).get("cells")):
            own, layer, reverse = match[1], int(match[2]), bool(match[3])
            if layer < self.num_layers and reverse in self._directions:
                cell = cells[layer * len(self._directions) + reverse]
                if isinstance(getattr(cell, own, None), Parameter) or own in cell._mg_buffers:
                    return cell, own
        return None

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Like `Module.register_buffer`. The name of a cell's buffer, with `_l0`, sets that one."""
        owner, own = self._locate(name) or (self, name)
        Module.register_buffer(owner, own, tensor, persistent)

    def __getattr__(self, name: str) -> Parameter:
        if found := self._locate(name):
            return getattr(*found)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if found := self._locate(name):
            setattr(*found, value)
        elif name in CELL_OPTIONS and type(self).__module__ == __name__:
            raise AttributeError(
                f"{name} is an option of the cells, so setting it here would do nothing. Build the "
                "layer with it; or for each of layer.cells, set cell.nonlinearity or cell.drop.p."
            )
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """The sizes, the options that differ from their defaults, and the cell options."""
        usual = {"num_layers": 1, "batch_first": False, "bidirectional": False, "dropout": 0}
        options = {key: vars(self)[key] for key in usual if vars(self)[key] != usual[key]}
        parts = [f"{key}={value!r}" for key, value in (options | self.cell_options).items()]
        cell = [type(self.cells[0]).__name__] if type(self) is Recurrent else []
        return ", ".join([*cell, str(self.input_size), str(self.hidden_size), *parts])


def _gathered(finals: tuple[Tensor, ...], batched: bool) -> Tensor | tuple[Tensor, ...]:
    """One member of the state, from all the cells: stacked if their shapes allow it."""
    if len({each.shape for each in finals}) > 1:
        return finals if batched else tuple(each[0] for each in finals)
    return ops.stack(finals) if batched else ops.stack(finals)[:, 0]


class _Options(TypedDict, total=False):
    batch_first: bool
    bidirectional: bool
    dropout: float
    dtype: DTypeLike | None
    bias: bool
    recurrent_dropout: float


class _RNNOptions(_Options, total=False):
    nonlinearity: Nonlinearity


class _LSTMOptions(_Options, total=False):
    forget_bias: float | None


class _GRUOptions(_Options, total=False):
    variant: Variant


class RNN(Recurrent[Tensor]):
    """A layer of `RNNCell`s: `outputs, h = rnn(x)`, with `x` of (time, batch, input_size).

    It takes the options of `Recurrent`, and the cell's `bias`, `nonlinearity` and
    `recurrent_dropout`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Unpack[_RNNOptions]
    ) -> None:
        super().__init__(RNNCell, input_size, hidden_size, num_layers, **options)


class LSTM(Recurrent[tuple[Tensor, Tensor]]):
    """A layer of `LSTMCell`s: `outputs, (h, c) = lstm(x)`, with `x` of (time, batch, input_size).

    It takes the options of `Recurrent`, and the cell's `bias`, `forget_bias` and
    `recurrent_dropout`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        **options: Unpack[_LSTMOptions],
    ) -> None:
        super().__init__(LSTMCell, input_size, hidden_size, num_layers, **options)


class GRU(Recurrent[Tensor]):
    """A layer of `GRUCell`s: `outputs, h = gru(x)`, with `x` of (time, batch, input_size).

    It takes the options of `Recurrent`, and the cell's `bias`, `variant` and `recurrent_dropout`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Unpack[_GRUOptions]
    ) -> None:
        options.setdefault("variant", "pytorch")  # always shown: the two forms are easily confused
        super().__init__(GRUCell, input_size, hidden_size, num_layers, **options)
