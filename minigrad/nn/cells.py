"""The three classic cells. Each is its equations; none has a backward pass of its own."""

from __future__ import annotations

from typing import Literal, get_args

from numpy.typing import DTypeLike

from ..autograd.ops import identity, relu, sigmoid, split, tanh
from ..autograd.tensor import MaybeNone, Tensor
from . import checks
from .cell import Cell
from .functional import linear
from .layers import LockedDropout, uniform
from .module import Parameter

Variant = Literal["pytorch", "textbook"]
Nonlinearity = Literal["tanh", "relu", "sigmoid", "identity"]
NONLINEARITIES = {"tanh": tanh, "relu": relu, "sigmoid": sigmoid, "identity": identity}


class _ClassicCell(Cell):
    """The parameters, in PyTorch's layout: the rows of all the gates in one matrix."""

    bias_ih: Parameter | MaybeNone
    bias_hh: Parameter | MaybeNone

    def __init__(self, input_size: int, hidden_size: int, recurrent_dropout: float) -> None:
        super().__init__(input_size, hidden_size)
        self.drop = LockedDropout(checks.probability("recurrent_dropout", recurrent_dropout))

    def _add_weights(self, gates: int, bias: bool, dtype: DTypeLike | None) -> None:
        rows, fan = gates * self.hidden_size, self.hidden_size
        self.weight_ih = uniform((rows, self.input_size), fan, dtype)
        self.weight_hh = uniform((rows, self.hidden_size), fan, dtype)
        self.bias_ih = uniform((rows,), fan, dtype) if bias else None
        self.bias_hh = uniform((rows,), fan, dtype) if bias else None

    def from_input(self, x: Tensor) -> Tensor:
        """U x + b, for all the gates side by side: (batch, gates × hidden_size)."""
        return linear(x, self.weight_ih, self.bias_ih)

    def from_state(self, h: Tensor) -> Tensor:
        """W h + b, for all the gates side by side: (batch, gates × hidden_size)."""
        return linear(self.dropped(h), self.weight_hh, self.bias_hh)

    def dropped(self, h: Tensor) -> Tensor:
        """`h` after recurrent dropout, whose mask is the same at every step of a sequence."""
        return self.drop(h) if self.drop.p else h


class RNNCell(_ClassicCell):
    """The simple recurrent cell: h = nonlinearity(U x + W h + b).

    U is `weight_ih`, W is `weight_hh`, and b is `bias_ih + bias_hh`. All start uniform in
    ±1/√hidden_size. `nonlinearity` is "tanh", "relu", "sigmoid" or "identity".

    `recurrent_dropout` drops from the h that W multiplies, with one mask for a whole sequence. The
    state that is carried on is left whole.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Nonlinearity = "tanh",
        *,
        recurrent_dropout: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, recurrent_dropout)
        self.nonlinearity = checks.choice("nonlinearity", nonlinearity, NONLINEARITIES)
        self._add_weights(1, bias, dtype)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """The next h, from `x` of (batch, input_size) and `h` of (batch, hidden_size)."""
        u = (self.from_input(x) + self.from_state(h)).named("u")
        return NONLINEARITIES[self.nonlinearity](u).named("h")


class LSTMCell(_ClassicCell):
    """Long short-term memory, whose state is `(h, c)`.

    The parameters and `recurrent_dropout` are those of `RNNCell`, with rows for the gates i, f, g
    and o, in that order. The forget gate's two biases start with the sum `forget_bias`, so that the
    cell begins by remembering. None leaves them random.
    """

    state_names = ("h", "c")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        forget_bias: float | None = 1.0,
        recurrent_dropout: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, recurrent_dropout)
        self._add_weights(4, bias, dtype)
        if forget_bias is not None and self.bias_ih is not None and self.bias_hh is not None:
            self.bias_ih.data[hidden_size : 2 * hidden_size] = forget_bias
            self.bias_hh.data[hidden_size : 2 * hidden_size] = 0

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The next `(h, c)`, each (batch, hidden_size), from `x` of (batch, input_size)."""
        h, c = state
        i, f, g, o = split(self.from_input(x) + self.from_state(h), 4, axis=-1)
        i = sigmoid(i).named("i")  # input gate
        f = sigmoid(f).named("f")  # forget gate
        g = tanh(g).named("g")  # candidate
        o = sigmoid(o).named("o")  # output gate
        c = (f * c + i * g).named("c")
        h = (o * tanh(c)).named("h")
        return h, c


class GRUCell(_ClassicCell):
    """The gated recurrent unit, with rows for the gates r, z and n, in that order.

    - `variant="pytorch"` applies the reset gate r after W, and z weighs the old state. Its
      parameters are named as those of `RNNCell`.
    - `variant="textbook"` applies r before W, and z weighs the candidate n. It has `weight_ih`,
      `weight_hh` for r and z, `weight_hn` for n, and one `bias`.

    So the weights of one cannot be loaded into the other. For `recurrent_dropout`, see `RNNCell`.
    """

    bias: Parameter | MaybeNone

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        variant: Variant = "pytorch",
        recurrent_dropout: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, recurrent_dropout)
        self.variant = checks.choice("variant", variant, get_args(Variant))
        if variant == "pytorch":
            self._add_weights(3, bias, dtype)
        else:
            self.weight_ih = uniform((3 * hidden_size, input_size), hidden_size, dtype)
            self.weight_hh = uniform((2 * hidden_size, hidden_size), hidden_size, dtype)
            self.weight_hn = uniform((hidden_size, hidden_size), hidden_size, dtype)
            self.bias = uniform((3 * hidden_size,), hidden_size, dtype) if bias else None

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """The next h, from `x` of (batch, input_size) and `h` of (batch, hidden_size)."""
        return self._pytorch(x, h) if self.variant == "pytorch" else self._textbook(x, h)

    def _pytorch(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_z, x_n = split(self.from_input(x), 3, axis=-1)
        h_r, h_z, h_n = split(self.from_state(h), 3, axis=-1)
        r = sigmoid(x_r + h_r).named("r")  # reset gate
        z = sigmoid(x_z + h_z).named("z")  # update gate
        n = tanh(x_n + r * h_n).named("n")  # candidate
        return (n + z * (h - n)).named("h")  # (1 - z) * n + z * h

    def _textbook(self, x: Tensor, h: Tensor) -> Tensor:
        dropped = self.dropped(h)
        x_r, x_z, x_n = split(linear(x, self.weight_ih, self.bias), 3, axis=-1)
        h_r, h_z = split(linear(dropped, self.weight_hh), 2, axis=-1)
        r = sigmoid(x_r + h_r).named("r")
        z = sigmoid(x_z + h_z).named("z")
        n = tanh(x_n + linear(r * dropped, self.weight_hn)).named("n")
        return (h + z * (n - h)).named("h")  # (1 - z) * h + z * n

    def extra_repr(self) -> str:
        """The sizes and the variant."""
        return f"{super().extra_repr()}, variant={self.variant!r}"
