"""Splitting a call's arguments into the values that a program takes, and a key for the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.nested import is_named_tuple, same_kind
from ..autograd.tensor import Tensor
from ..recurrence.masks import carries_masks

SETTINGS = {type(None), bool, int, str, bytes, type(...)}


class Signature:
    """Two calls with equal `key`s differ only in the numbers inside their tensors and arrays."""

    __slots__ = ("key", "leaves", "objects")

    def __init__(self, arguments: Any) -> None:
        self.leaves: list[Any] = []  # tensors and arrays
        # Other arguments, such as modules. The key has only their ids, and a guard looks inside.
        self.objects: list[Any] = []
        description = self._described(arguments)
        ids = [id(x._node if isinstance(x, Tensor) else x) for x in self.leaves]
        last_places = dict(zip(ids, itertools.count()))  # One tensor may be passed twice.
        self.key = description, *map(last_places.get, ids)

    def _described(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            return kind, *map(self._described, value)
        if isinstance(value, Tensor):
            node = value.node
            self.leaves.append(value)
            has_masks = value._masks is not None and carries_masks(value)
            return (
                kind,
                type(node),
                node.value.shape,
                node.value.dtype,
                node.requires_grad,
                has_masks,
            )
        if kind in SETTINGS:
            return kind, value
        if kind is dict:
            return kind, *map(self._described, value.items())
        if kind is np.ndarray and value.dtype.kind in "biuf":
            self.leaves.append(value)
            return kind, value.shape, value.dtype
        if isinstance(value, float | np.number | np.bool_ | range | slice | np.dtype):
            return kind, repr(value)  # Unlike `==`, this tells 0.0 from -0.0, and matches NaN.
        if is_named_tuple(value):
            self.objects.append(kind)
            return kind, *map(self._described, value)
        self.objects.append(value)
        return id(value)


def replace_within(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each leaf `x` of its tuples, lists and dicts replaced by `replace(x)`.

    Lists and dicts are changed in place, so that the caller sees whatever the function does to
    them.
    """
    if type(value) is tuple or is_named_tuple(value):
        members = [replace_within(each, replace) for each in value]
        return value if all(a is b for a, b in zip(members, value)) else same_kind(value, members)
    if type(value) in (list, dict):
        for key in list(value) if type(value) is dict else range(len(value)):
            value[key] = replace_within(value[key], replace)
        return value
    return replace(value)
