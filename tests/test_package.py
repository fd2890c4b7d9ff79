"""The package as a whole: what it loads, what it offers, and which way its imports point."""

import ast
import graphlib
import importlib.util
import inspect
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad as mg

PACKAGE = Path(mg.__file__).parent
REFERENCE = Path(__file__).parent / "reference"

# A part imports only itself and the parts of earlier levels.
LEVELS = [
    {"files", "signals"},
    {"autograd"},
    {"backends"},
    {"recurrence"},
    {"nn"},
    {"optim", "serialization"},
    {"tracing"},
    {"runs"},
    {"viz"},
    {"compiler"},
    {"__init__"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}
SOURCES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py"))]


def imports(path, package):
    """The full name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_importing_loads_only_numpy():
    script = (
        "import sys, numpy, numpy.random; before = set(sys.modules); import minigrad;"
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True)
    outside = set(loaded.split()) - sys.stdlib_module_names - {"numpy"}
    assert {name for name in outside if not name.startswith("_sysconfigdata")} == {"minigrad"}


@pytest.fixture(scope="module")
def imported():
    """The names that each file of the package imports."""
    return {
        source: list(imports(PACKAGE / source, ".".join(["minigrad", *source.parts[:-1]])))
        for source in SOURCES
    }


def test_imports_point_one_way(imported):
    for source, names in imported.items():
        own = source.parts[0].removesuffix(".py")
        assert own in LEVEL, f"give {own} a place in LEVELS"
        for name in names:
            top, part, *_ = [*name.split("."), "__init__"]
            assert top != "torch", source
            if top == "minigrad" and part != own:
                assert LEVEL.get(part, LEVEL["__init__"]) < LEVEL[own], f"{source} imports {name}"


def module_name(source):
    return ".".join(["minigrad", *source.with_suffix("").parts]).removesuffix(".__init__")


def test_imports_point_one_way_within_folders_too(imported):
    sources = {module_name(source): source for source in SOURCES if source.stem != "__main__"}
    needs = {}
    for name, source in sources.items():
        needs[name] = {x if x in sources else x.rpartition(".")[0] for x in imported[source]}
    # Under TYPE_CHECKING alone, the operations name the public tensor, for their annotations.
    needs["minigrad.autograd.ops.declaring"].remove("minigrad.autograd.tensor")
    order = list(graphlib.TopologicalSorter(needs).static_order())  # raises at a cycle
    assert order.index("minigrad.autograd.core") < order.index("minigrad.autograd.tensor")
    assert not any(name.startswith("minigrad") for name in needs["minigrad.autograd.core"])


def test_the_reference_derivations_stand_on_numpy_alone():
    names = [name for path in REFERENCE.glob("*.py") for name in imports(path, "reference")]
    assert {name.partition(".")[0] for name in names} == {"numpy", "reference", "types"}


@pytest.mark.parametrize("module", [mg, mg.nn, mg.nn.functional, mg.nn.init, mg.nn.utils, mg.optim])
def test_every_exported_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


def public_objects():
    """Each exported name, and each public method and property of the exported classes."""
    for module in [mg, mg.nn, mg.nn.functional, mg.nn.init, mg.nn.utils, mg.optim]:
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            bases = (mg.Tensor, mg.nn.Module, mg.optim.Optimizer)
            if isinstance(value, type) and issubclass(value, bases):
                for attribute, member in inspect.getmembers(value):
                    is_code = inspect.isfunction(member) or isinstance(member, property)
                    if is_code and not attribute.startswith("_"):
                        yield f"{name}.{attribute}", member


def test_every_public_name_has_a_docstring_of_its_own():
    # An object without a docstring, such as a primitive, would show that of its class.
    lacking = [
        name
        for name, value in public_objects()
        if not value.__doc__ or value.__doc__ == type(value).__doc__
    ]
    assert lacking == []
    assert "tanh(x)" in pydoc.render_doc(mg.tanh)
    assert "hyperbolic tangent" in pydoc.render_doc(mg.tanh)
