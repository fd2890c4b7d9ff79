"""Marks that say which of a slow test's cases are enough for an everyday run.

The others make the same check with another seed, size, layer or backend. They run in CI, and with
`--all-cases`. Every test keeps at least one case.
"""

import pytest


def enough(**values):
    """`@enough(seed=[0, 7])` keeps the cases whose arguments are among these."""
    return pytest.mark.enough(values, only_in_c=False)


def enough_in_c(**values):
    """The same, but only for the cases that build C. A build takes longer than most tests."""
    return pytest.mark.enough(values, only_in_c=True)


# For a test of Python code that both compiled backends share.
numpy_is_enough = pytest.mark.enough(None, only_in_c=True)


def is_kept(case):
    arguments = case.callspec.params if hasattr(case, "callspec") else {}
    is_in_c = any(arguments.get(name) in ("native", "auto") for name in ("backend", "compiled"))
    for mark in case.iter_markers("enough"):
        (values,) = mark.args
        if mark.kwargs["only_in_c"] and not is_in_c:
            continue
        if values is None or any(arguments[name] not in values[name] for name in values):
            return False
    return True
