"""Which cases of a test run by default. The others run in CI, and with `--all-cases`.

They make the same check again, with another seed, size, layer or backend. Building C takes longer
than most tests do, so a test that runs on each backend does that only if it is marked `in_c_too`.
"""

import pytest


def enough(**values):
    """`@enough(seed=[0, 7])` keeps only the cases whose arguments are among these."""
    return pytest.mark.enough(values)


def in_c_too(**values):
    """Keep the cases on the native backend: all, or those whose arguments are among these."""
    return pytest.mark.in_c_too(values)


def is_kept(case):
    arguments = case.callspec.params if hasattr(case, "callspec") else {}

    def fits(mark):
        return all(arguments[name] in values for name, values in mark.args[0].items())

    builds_c = any(arguments.get(name) in ("native", "auto") for name in ("backend", "compiled"))
    if builds_c and not any(map(fits, case.iter_markers("in_c_too"))):
        return False
    return all(map(fits, case.iter_markers("enough")))
