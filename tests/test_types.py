"""What mypy makes of users' programs: it flags each mistake, and nothing in the manual."""

import os
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

pytest.importorskip("mypy", reason="needs mypy installed")

ROOT = Path(__file__).resolve().parents[1]
MISTAKES = ROOT / "tests" / "data" / "mistakes.py"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# A page gives one name to several things in turn, and PyTorch's types take long to read.
CONFIG = """
[mypy]
follow_imports = silent
check_untyped_defs = True
implicit_reexport = False
allow_redefinition = True
[mypy-torch.*,safetensors.torch,tqdm.*]
follow_imports = skip
ignore_missing_imports = True
"""


def program(path):
    """A script's text; or a page's blocks as one script, with the page's line numbers."""
    text, code = path.read_text(encoding="utf-8"), ""
    if path.suffix == ".py":
        return text
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n"))
        code += textwrap.dedent(block[2])
    return code


def script_name(path):
    return path.name if path.suffix == ".py" else f"{path.stem.replace('-', '_')}_md.py"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Each script's errors as `(line, message)`, from one run of mypy."""
    folder = tmp_path_factory.mktemp("types")
    (folder / "mypy.ini").write_text(CONFIG, encoding="utf-8")
    for path in [MISTAKES, *PAGES, *EXAMPLES]:
        (folder / script_name(path)).write_text(program(path), encoding="utf-8")
    environment = os.environ | {"MYPYPATH": str(ROOT)}  # mypy.ini would split C:\... at the colon
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "."]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "(checked " in done.stdout, done.stdout + done.stderr
    found = defaultdict(list)
    for name, line, message in re.findall(r"^(.+?):(\d+): error: (.*)$", done.stdout, re.MULTILINE):
        found[name].append((int(line), message))
    return found


def test_each_mistake_is_flagged_and_no_other_line(errors):
    lines = enumerate(program(MISTAKES).splitlines(), 1)
    marked = {number for number, line in lines if line.endswith("# wrong")}
    assert {number for number, _ in errors[MISTAKES.name]} == marked


def test_the_manual_and_the_examples_raise_no_alarm(errors):
    paths = [*PAGES, *EXAMPLES]
    assert [(path.name, *each) for path in paths for each in errors[script_name(path)]] == []
