"""A record of which objects some places hold, and a fast check that they still hold them.

The check runs at every call of a compiled function. So places of one kind are kept in parallel
lists, which `map` goes through without running any Python. Each place has a label for messages.
"""

from __future__ import annotations

import itertools
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

_ABSENT = object()


class _Places:
    """Places that are all read in one way, by `read(owner, key, default)`."""

    def __init__(self, read: Callable[[Any, Any, Any], Any]) -> None:
        self.read = read
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.held: list[Any] = []
        self.labels: list[str] = []

    def add(self, owner: Any, key: Any, label: str) -> None:
        self.owners.append(owner)
        self.keys.append(key)
        self.held.append(self.read(owner, key, _ABSENT))
        self.labels.append(label)

    def now(self) -> Iterable[Any]:
        return map(self.read, self.owners, self.keys, itertools.repeat(_ABSENT))

    def change(self) -> str | None:
        if all(map(operator.is_, self.now(), self.held)):
            return None
        places = zip(self.now(), self.held, self.labels)
        return next((label for new, old, label in places if new is not old), "a variable")

    def take_out(self, owner: Any) -> list[Any]:
        """Remove an owner's places, and return their keys."""
        keys = []
        for at in reversed(range(len(self.owners))):
            if self.owners[at] is owner:
                keys.append(self.keys[at])
                del self.owners[at], self.keys[at], self.held[at], self.labels[at]
        return keys


class _Collections:
    """Collections whose members are watched. With `read`, `read(member)` is watched instead."""

    def __init__(self, read: Callable[[Any], Any] | None = None) -> None:
        self.read = read
        self.collections: list[Collection[Any]] = []
        self.lengths: list[int] = []
        self.held: list[Any] = []
        self.labels: list[str] = []

    def add(self, collection: Collection[Any], label: str) -> None:
        self.collections.append(collection)
        self.lengths.append(len(collection))
        self.held += self._members([collection])
        self.labels.append(label)

    def _members(self, collections: Iterable[Collection[Any]]) -> Iterable[Any]:
        members = itertools.chain.from_iterable(collections)
        return map(self.read, members) if self.read else members

    def change(self) -> str | None:
        are_as_long = [*map(len, self.collections)] == self.lengths
        if are_as_long and all(map(operator.is_, self._members(self.collections), self.held)):
            return None
        held = iter(self.held)
        for collection, length, label in zip(self.collections, self.lengths, self.labels):
            if not _are_same([*self._members([collection])], [*itertools.islice(held, length)]):
                return label
        return "a container"


class Snapshot:
    def __init__(self) -> None:
        self.entries = _Places(dict.get)
        self.class_entries = _Places(types.MappingProxyType.get)
        self.attributes = _Places(getattr)
        self.members = _Collections()
        self.member_types = _Collections(type)
        # In `_namespaces`, only the set of names is watched. `_libraries` are the namespaces of
        # minigrad's own classes and modules. Both are compared with `==`, which is quicker than
        # `is` on each entry, and is exact for strings and functions.
        self._namespaces: list[Mapping[str, Any]] = []
        self._names: list[tuple[str, ...]] = []
        self._name_labels: list[str] = []
        self._libraries: list[Mapping[str, Any]] = []
        self._library_copies: list[Mapping[str, Any]] = []
        self._readers: list[tuple[Callable[[], Iterable[Any]], list[Any], str]] = []
        self._contents: list[tuple[Callable[[], bytes], bytes, str]] = []

    def add_names(self, namespace: Mapping[str, Any], label: str) -> None:
        self._namespaces.append(namespace)
        self._names.append(tuple(namespace))
        self._name_labels.append(label)

    def add_library(self, namespace: Mapping[str, Any]) -> None:
        self._libraries.append(namespace)
        self._library_copies.append(dict(namespace))

    def add_reader(self, read: Callable[[], Iterable[Any]], label: str) -> None:
        """Watch the objects that `read` gives."""
        self._readers.append((read, [*read()], label))

    def add_contents(self, read: Callable[[], bytes], label: str) -> None:
        """Watch the bytes of something that holds no objects, such as an array."""
        self._contents.append((read, read(), label))

    def hold_weakly(self, owner: Any) -> None:
        """Watch `owner` by a weak reference. It will hold this snapshot, so this avoids a cycle."""
        reference, keys = weakref.ref(owner), self.entries.take_out(vars(owner))
        self.attributes.take_out(owner)
        for at in reversed(range(len(self._namespaces))):
            if self._namespaces[at] is vars(owner):
                del self._namespaces[at], self._names[at], self._name_labels[at]

        def read() -> list[Any]:
            entries = vars(reference())
            return [type(reference()), *entries, *map(entries.get, keys)]

        self.add_reader(read, "an attribute")

    def change(self) -> str | None:
        """The label of a place that has changed, or None."""
        try:
            label = self.entries.change() or self.attributes.change() or self.members.change()
        except ValueError:  # A closure's variable has been deleted.
            return "a variable"
        if label := label or self.class_entries.change() or self.member_types.change():
            return label
        if (names := [*map(tuple, self._namespaces)]) != self._names:
            return next(x for a, b, x in zip(names, self._names, self._name_labels) if a != b)
        if self._libraries != self._library_copies:
            return "a library's function"
        for read, before, label in self._readers:
            if not _are_same([*read()], before):
                return label
        for read_bytes, old_bytes, label in self._contents:
            if read_bytes() != old_bytes:
                return label
        return None


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
