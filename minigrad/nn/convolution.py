"""Convolution along a sequence."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Literal

from numpy.typing import DTypeLike

from ..autograd import ops
from ..autograd.provenance import composite
from ..autograd.tensor import MaybeNone, Tensor, TensorLike
from . import checks
from .layers import uniform
from .module import Module, Parameter

Size = int | tuple[int]  # PyTorch takes both
DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def _single(size: Any) -> Any:
    return size[0] if isinstance(size, tuple) and len(size) == 1 else size


class Conv1d(Module):
    """A linear layer on each window of `(batch, channels, length)`, or of `(channels, length)`.

    With `groups`, the channels are split into groups, and each output reads its own group's inputs.

    `dilation` is the spacing of a window's elements. `padding` is a number of zeros for each end,
    "same" or "valid". For a causal convolution, pad the start alone with `mg.pad`. The layer knows
    nothing of masks, resets or earlier parts of a sequence.
    """

    bias: Parameter | MaybeNone

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | Literal["same", "valid"] = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_channels = checks.size("in_channels", in_channels)
        self.out_channels = checks.size("out_channels", out_channels)
        self.kernel_size = checks.size("kernel_size", _single(kernel_size))
        self.stride = checks.size("stride", _single(stride))
        self.dilation = checks.size("dilation", _single(dilation))
        self.groups = checks.size("groups", groups)
        self.padding = 0 if padding == "valid" else _single(padding)
        if padding == "same":
            if self.stride != 1:
                raise ValueError("padding='same' needs stride=1. Give the padding as a number.")
        elif not isinstance(self.padding, Integral) or int(self.padding) < 0:
            raise ValueError(
                f"padding is 'same', 'valid' or an integer of at least 0; got {padding!r}. "
                "To pad one end only, use mg.pad."
            )
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide both {in_channels} and {out_channels} channels; got {groups}."
            )
        shape = (out_channels, in_channels // groups, self.kernel_size)
        self.weight = uniform(shape, shape[1] * shape[2], dtype)
        self.bias = uniform((out_channels,), shape[1] * shape[2], dtype) if bias else None

    @composite
    def forward(self, x: TensorLike) -> Tensor:
        """Map (batch, in_channels, length) to (batch, out_channels, number of windows)."""
        x = checks.layer_input(self, x, self.weight.dtype)
        if x.ndim not in (2, 3) or x.shape[-2] != self.in_channels:
            raise ValueError(
                f"Conv1d expects (batch, {self.in_channels}, length), with or without the batch; "
                f"got {x.shape}. For (time, batch, features), pass x.transpose((1, 2, 0))."
            )
        batch = x.shape[:-2]
        reach = self.dilation * (self.kernel_size - 1)  # from a window's first place to its last
        if self.padding:
            total_padding = reach if self.padding == "same" else 2 * self.padding
            before = total_padding // 2
            x = ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, total_padding - before)])
        positions = x.shape[-1] - reach  # the number of places at which a window fits
        if positions < 1:
            raise ValueError(
                f"Conv1d's window spans {reach + 1} places, and its padded input only "
                f"{x.shape[-1]}. Pass a longer input, or more padding."
            )

        offsets = range(0, reach + 1, self.dilation)
        windows = ops.stack([x[..., at : at + positions : self.stride] for at in offsets], -2)
        length, width = windows.shape[-1], self.weight.shape[1] * self.kernel_size
        windows = windows.reshape(*batch, self.groups, width, length)
        weight = self.weight.reshape(self.groups, -1, width)
        # g is the group, o an output channel, w an element of a window, and l the window's number.
        y = ops.einsum("gow,...gwl->...gol", weight, windows)
        y = y.reshape(*batch, self.out_channels, length)
        return y if self.bias is None else y + self.bias[:, None]

    def extra_repr(self) -> str:
        """The sizes, and the options that differ from their defaults."""
        parts = [str(self.in_channels), str(self.out_channels), f"kernel_size={self.kernel_size}"]
        for name, default in DEFAULTS.items():
            if getattr(self, name) != default:
                parts.append(f"{name}={getattr(self, name)!r}")
        if self.bias is None:
            parts.append("bias=False")
        return ", ".join(parts)
