"""The events, other than operations, of which the library tells a tracer.

A tracer records what a function does so that it can be compiled. `apply` shows it each operation,
but it must also know when Python reads a value or changes a weight. Without a tracer, `listener()`
gives an object that ignores all of this, so a first reading can skip every such call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from .core import Node, Params, Primitive, Tensor, mode

Training = Literal["clear", "backward", "clip", "step"]


class Listener:
    """The base class of tracers. It ignores every event."""

    outer: Listener | None = None  # the tracer of the function around a traced step
    unrolls_loops = False  # whether a scan must run step by step, even if it has a backend

    def on_operation(
        self, node: Node, primitive: Primitive, inputs: tuple[Node, ...], params: Params
    ) -> None:
        """A node was made without `apply`, as those of a compiled scan are."""

    def on_read(self, node: Node) -> None:
        """Python is about to see the values of a node, or to write over them."""

    def on_number(self, node: Node, number: Any) -> None:
        """`item()` is about to return this number."""
        self.on_read(node)

    def on_requires_grad(self, node: Node) -> None:
        """Python is about to see whether a node requires a gradient."""

    def on_call(self, function: Callable[..., Any]) -> None:
        """The library is about to call a method that users may have written, such as `forward`."""

    def on_members(self, module: Any) -> None:
        """The library is about to search a module's attributes for parameters and modules."""

    def on_opaque(self, primitive: Primitive) -> None:
        """A primitive without a shape rule is applied, which may run any code."""

    def on_gradient(self, inputs: list[Node]) -> bool:
        """`mg.grad` is about to sweep back to these nodes. Say whether to trace that sweep."""
        return False

    def on_untraceable(self, what: str) -> None:
        """Something happens that a trace cannot hold. `what` completes "It ..."."""

    def on_unrepeatable(self) -> None:
        """These values take a rare path through the library, so the trace must not be reused."""

    def on_arrays(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that works on plain values, outside the graph, and has no effect.

        It gets the array of each tensor. A tracer may note the call, to repeat it on new values.
        """
        return function(*[x._read() if isinstance(x, Tensor) else x for x in args])  # type: ignore[attr-defined]

    def on_training(self, kind: Training, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that changes gradients or weights. A tracer notes it as a whole."""
        self.on_untraceable("takes a gradient" if kind == "backward" else "uses .grad")
        return function(*args)


_NO_ONE = Listener()


def listener() -> Listener:
    """This thread's tracer, or else a listener that ignores every event."""
    return mode.tracer if isinstance(mode.tracer, Listener) else _NO_ONE
