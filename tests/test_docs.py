"""The README and the manual: their code runs, their links resolve, and the reference is whole.

A page's ```python blocks run in order, in one namespace, in an empty folder; ```py blocks do not
run. A comment at the end of a `print` line is what it must print, with `...` for any text.
"""

import ast
import doctest
import importlib
import inspect
import io
import re
import sys
import textwrap
import tokenize
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import pytest

import minigrad as mg
from minigrad import nn

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# Each public namespace, by the prefix that the reference gives its names.
MODULES = {
    "mg": "minigrad",
    "nn": "minigrad.nn",
    "F": "minigrad.nn.functional",
    "nn.init": "minigrad.nn.init",
    "nn.utils": "minigrad.nn.utils",
    "optim": "minigrad.optim",
    "mg.compiler": "minigrad.compiler",
}
CLASSES = {"t": mg.Tensor, "module": nn.Module}


def read(page):
    return page.read_text(encoding="utf-8")


def python_blocks(text):
    """Each block's code, after enough blank lines that its line numbers are the page's."""
    return [
        "\n" * text.count("\n", 0, fence.start(3)) + textwrap.dedent(fence[3])
        for fence in FENCE.finditer(text)
        if fence[2] == "python"
    ]


def stated_output(code):
    """The comment that ends each `print` call, by the line on which the call starts."""
    comments = {
        token.start[0]: token.string.removeprefix("#").strip()
        for token in tokenize.generate_tokens(io.StringIO(code).readline)
        if token.type == tokenize.COMMENT
    }
    return {
        node.lineno: comments[node.end_lineno]
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", None) == "print"
        and node.end_lineno in comments
    }


def run_blocks(blocks, filename):
    printed = defaultdict(io.StringIO)

    def print_by_line(*values, **options):
        print(*values, **{**options, "file": printed[sys._getframe(1).f_lineno]})

    namespace = {"__name__": "__main__", "print": print_by_line}
    matches = doctest.OutputChecker().check_output
    for code in blocks:
        exec(compile(code, filename, "exec"), namespace)
        for line, stated in stated_output(code).items():
            actual = printed[line].getvalue().strip()
            assert matches(stated, actual, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), (
                f"{filename}:{line} prints {actual!r}, but its comment says {stated!r}"
            )


def imports_torch(code):
    return re.search(r"^\s*(import|from) (safetensors\.)?torch\b", code, re.MULTILINE)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(read(page))], ids=lambda page: page.name
)
def test_code_runs_and_prints_what_it_says(page, empty_folder):
    blocks = python_blocks(read(page))
    runnable = [code for code in blocks if find_spec("torch") or not imports_torch(code)]
    run_blocks(runnable, str(page))
    if left := len(blocks) - len(runnable):
        pytest.skip(f"{left} of the {len(blocks)} block(s) of {page.name} need PyTorch installed")


@pytest.mark.parametrize("said", ["3", "about two"])
def test_a_wrong_comment_is_caught_on_its_line(said):
    page = f"```python\nx = 2\n```\n\n```py\nx = 3\n```\n\n```python\nprint(x)  # {said}\n```\n"
    with pytest.raises(AssertionError, match=f"page:10 prints '2', but its comment says '{said}'"):
        run_blocks(python_blocks(page), "page")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_images_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    broken = []
    for link in re.findall(r"""(?:\]\(|\b(?:src|href)=")([^)"\s]+)""", prose):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                broken.append(link)
    assert not broken


def public_members(prefix):
    if prefix in CLASSES:
        owner = CLASSES[prefix]
        names = [name for name in dir(owner) if not name.startswith("_")]
    else:
        owner = importlib.import_module(MODULES[prefix])
        names = owner.__all__
    return owner, names


def reference_entries(prefix):
    """`{"name": "arguments"}` for each `prefix.name(arguments)` in the reference."""
    entry = rf"`{re.escape(prefix)}\.(\w+)(?:\(([^`]*)\))?`"
    entries = defaultdict(str)
    for name, arguments in re.findall(entry, read(ROOT / "docs" / "reference.md")):
        entries[name] = entries[name] or arguments
    return entries


@pytest.mark.parametrize("prefix", [*MODULES, *CLASSES])
def test_the_reference_has_every_public_name_and_no_other(prefix):
    owner, names = public_members(prefix)
    entries = reference_entries(prefix)
    assert [name for name in names if name not in entries] == []
    assert [name for name in entries if not hasattr(owner, name)] == []


@pytest.mark.parametrize("prefix", [*MODULES, *CLASSES])
def test_the_reference_has_every_argument_and_default(prefix):
    owner, _ = public_members(prefix)
    missing = []
    for name, arguments in reference_entries(prefix).items():
        member = getattr(owner, name, None)
        if not arguments or not (inspect.isfunction(member) or inspect.isclass(member)):
            continue
        call = ast.parse(f"def f({arguments}): ...").body[0].args
        nodes = [*call.args, *call.kwonlyargs]
        defaults = [None] * (len(call.args) - len(call.defaults)) + call.defaults + call.kw_defaults
        documented = {
            node.arg: ast.literal_eval(default) if default else inspect.Parameter.empty
            for node, default in zip(nodes, defaults)
        }
        real = inspect.signature(member).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in real.values()):
            missing += [f"{prefix}.{name} has no {key}" for key in documented if key not in real]
        for each in real.values():
            is_named = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if is_named and each.name != "self" and documented.get(each.name, ...) != each.default:
                missing.append(f"{prefix}.{name}: {each}")
    assert not missing
