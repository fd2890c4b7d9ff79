"""Finding a C compiler, doing without one, and the cache of what it has built."""

import contextlib
import errno
import importlib.util
import os
import shlex
import stat
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.native.toolchain import CACHE_FILES
from tests.compiler.comparing import assert_same_layer, program_of, variable
from tests.compiler.processes import finish, start
from tests.nn.models import INPUTS, make

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the native backend needs a Unix")

CC = os.environ.get("CC", "")

RUNNING_SUM = """
import minigrad as mg
_, h = mg.scan(lambda x, h: ((), h + x), mg.ones(3, 1, 1), mg.ones(1, 1), backend="native")
print(mg.compiler.programs(h)[0].backend, h.item())
"""


def running_sum(backend):
    """The program of a tiny scan, whose result is checked."""
    _, h = mg.scan(lambda x, h: ((), h + x), mg.ones(3, 1, 1), mg.ones(1, 1), backend=backend)
    assert h.item() == 4
    return program_of(h)


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


def failing_on_loops(path, condition="true"):
    """A compiler that passes the probe. It then fails if the shell's condition holds."""
    failure = f"if {condition}; then echo 'error: no such builtin' >&2; exit 1; fi"
    return script(
        path, f'case "$*" in *probe.c*) ;; *) {failure};; esac\nexec {os.environ["CC"]} "$@"'
    )


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder for built code, not yet made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "minigrad"


@pytest.fixture
def builds(c_compiler, cache, tmp_path, monkeypatch):
    """Sets CC to a compiler that has built nothing yet. `builds()` lists its calls' arguments."""
    log = tmp_path / "calls"
    log.touch()
    text = f'echo "$@" >> {shlex.quote(str(log))}\nexec {shlex.join(c_compiler)} "$@" -O0'
    monkeypatch.setenv("CC", script(tmp_path / "my tools" / "cc", text))
    return lambda: [call for call in log.read_text().splitlines() if "probe.c" not in call]


def assert_falls_back(reason):
    program = running_sum("auto")
    assert program.backend == "numpy"
    assert reason in program.reason
    with pytest.raises(mg.compiler.CompileError, match="backend='auto'") as caught:
        running_sum("native")
    assert reason in str(caught.value)


def test_cc_is_respected_with_its_options_and_no_shell_reads_it(builds, tmp_path, monkeypatch):
    option = f"-DUNUSED=$(touch${{IFS}}{tmp_path}/by_a_shell)"
    monkeypatch.setenv("CC", f"{os.environ['CC']} {option}")
    assert running_sum("auto").backend == "native"
    assert builds() and all(call.startswith(option) for call in builds())
    assert not (tmp_path / "by_a_shell").exists()


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_falls_back("no C compiler was found; install gcc or clang")
    assert running_sum("numpy").reason == "asked for"


@pytest.mark.parametrize(
    ("command", "reason"),
    [("no-such-compiler -O1", "no-such-compiler, which was not found"), ("cc '", "not a command")],
)
def test_a_wrong_cc_is_not_replaced_by_another_compiler(command, reason, monkeypatch):
    monkeypatch.setenv("CC", command)
    assert_falls_back(reason)


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs: pip install -e '.[cc]'")
def test_zig_builds_if_no_other_compiler_does(cache, tmp_path, monkeypatch, rng):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert_same_layer(make("lstm"), variable(rng, 4, 2, INPUTS), "native")

    calls = tmp_path / "calls"
    script(tmp_path / "mac" / "cc", f'echo "$@" >> {shlex.quote(str(calls))}; exit 1')
    for _ in range(2):  # The second process finds zig's build, and so does not probe `cc`.
        assert finish(start(RUNNING_SUM, PATH=str(tmp_path / "mac"))) == "native 4.0"
    assert calls.read_text().count("probe.c") == 1


def test_a_compiler_that_builds_rubbish(cache, tmp_path, monkeypatch):
    text = 'while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"'
    monkeypatch.setenv("CC", script(tmp_path / "cc", text))
    with pytest.warns(UserWarning, match="could not be built"):
        assert_falls_back("failed")


@pytest.mark.parametrize("condition", ["true", 'echo "$*" | grep -qE "march|mcpu"'])
def test_a_failed_build_of_our_own_c_is_said_aloud(condition, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", failing_on_loops(tmp_path / "new-cc", condition))
    with pytest.warns(UserWarning, match="runs on NumPy.*error: no such builtin"):
        assert_falls_back("error: no such builtin")


def test_only_a_slow_build_is_announced(builds, tmp_path, monkeypatch, capsys):
    patience = "minigrad.compiler.native.toolchain.PATIENCE"
    monkeypatch.setattr(patience, 1000)
    running_sum("native")
    assert not capsys.readouterr().err

    said = tmp_path / "said"  # This compiler does not end until something has been said.
    text = (
        f'until test -s {shlex.quote(str(said))}; do sleep 0.1; done\nexec {os.environ["CC"]} "$@"'
    )
    monkeypatch.setenv("CC", script(tmp_path / "slow-cc", text))
    monkeypatch.setattr(patience, 0)
    with said.open("w") as file, contextlib.redirect_stderr(file):
        running_sum("native")
    assert "minigrad: the C compiler is building" in said.read_text()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("echo 'a note' >&2; echo 'error: out of cheese' >&2; exit 1", "error: out of cheese"),
        (r"printf 'error: \377' >&2; exit 1", "error: "),
        ("exit 3", "exit status 3"),
        ("exit 0", "failed"),
    ],
    ids=["with a message", "not in UTF-8", "in silence", "builds nothing"],
)
def test_a_failing_compiler(text, reason, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "cc", text))
    assert_falls_back(reason)


def test_a_compiler_that_builds_nothing_is_tried_once(cache, tmp_path, monkeypatch):
    text = f"echo >> {shlex.quote(str(tmp_path))}/calls; echo 'no developer tools' >&2; exit 1"
    monkeypatch.setenv("CC", script(tmp_path / "cc", text))
    assert_falls_back("no developer tools")
    outputs, _ = make("gru").compile()(mg.ones(3, 2, INPUTS))
    assert "no developer tools" in program_of(outputs).reason
    assert (tmp_path / "calls").read_text() == "\n"


def test_one_program_that_fails_is_not_held_against_the_compiler(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", failing_on_loops(tmp_path / "moody-cc", 'test "$FAIL"'))
    monkeypatch.setenv("FAIL", "yes")
    with pytest.warns(UserWarning, match="could not be built"):
        assert running_sum("auto").backend == "numpy"
    monkeypatch.delenv("FAIL")
    assert running_sum("native").backend == "native"


def test_auto_goes_on_if_only_the_backward_loop_fails(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", failing_on_loops(tmp_path / "moody-cc", 'test "$FAIL"'))
    xs = mg.ones(3, 1, 1, requires_grad=True)
    _, h = mg.scan(lambda x, h: ((), 2 * h + x), xs, mg.ones(1, 1), backend="auto")
    assert program_of(h).backend == "native"
    monkeypatch.setenv("FAIL", "yes")
    with pytest.warns(UserWarning, match="no such builtin"):
        h.sum().backward()
    assert xs.grad.ravel().tolist() == [4, 2, 1]


@pytest.mark.filterwarnings("ignore:This step runs on NumPy")
def test_a_compiler_that_hides_symbols_does_not_break_auto(builds, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} -fvisibility=hidden")
    running_sum("auto")


def test_a_compiler_that_does_not_know_this_processor_still_serves(builds, tmp_path, monkeypatch):
    text = f'case "$*" in *=native*) exit 1;; esac\nexec {os.environ["CC"]} "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "old-cc", text))
    assert running_sum("auto").backend == "native"


@pytest.mark.skipif("-m" in CC, reason="CC names a processor itself")
def test_a_build_without_vector_instructions_is_not_kept_for_good(builds, tmp_path, monkeypatch):
    text = f'case "$FAIL $*" in yes*=native*) exit 1;; esac\nexec {os.environ["CC"]} "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "moody-cc", text))
    assert finish(start(RUNNING_SUM, FAIL="yes")) == "native 4.0"
    count = len(builds())
    assert finish(start(RUNNING_SUM, FAIL="yes")) == "native 4.0"
    assert finish(start(RUNNING_SUM)) == "native 4.0"
    assert len(builds()) == 2 * count and all("=native" in call for call in builds()[count:])


@pytest.mark.parametrize(
    "ending",
    [
        "kill -KILL $$",
        "exit 130",
        "echo 'gcc: fatal error: Killed signal terminated program cc1' >&2; exit 1",
    ],
)
@pytest.mark.parametrize("once", [False, True])
def test_a_killed_compiler_is_not_held_against_it(ending, once, builds, tmp_path, monkeypatch):
    mark = tmp_path / "kill"
    mark.touch()
    is_killed = f"{'rm' if once else 'test -e'} {shlex.quote(str(mark))}"
    text = f'if {is_killed}; then {ending}; fi\nexec {os.environ["CC"]} "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "killed-cc", text))
    if not once:
        with pytest.raises(RuntimeError, match="interrupted or killed"):
            running_sum("auto")
        mark.unlink()
    assert running_sum("auto").backend == "native"
    assert builds() and all("=native" in call or "-m" in CC for call in builds())


@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_a_new_length_or_batch_size_builds_nothing(padded, builds, rng):
    layer, counts = make("gru"), set()
    for steps, batch in [(4, 2), (9, 2), (1, 7), (3, 70), (3, 5), (3, 1)]:
        lengths = rng.integers(1, steps + 1, batch) if padded else None
        assert_same_layer(layer, variable(rng, steps, batch, INPUTS), "native", lengths=lengths)
        counts.add(len(builds()))
    assert len(counts) == 1 and counts != {0}


def test_processes_share_the_cache_and_mend_it(builds, cache):
    for process in [start(RUNNING_SUM) for _ in range(2)]:  # both at once, on an empty cache
        assert finish(process) == "native 4.0"
    assert {path.suffix for path in cache.iterdir()} == {".so"}
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700

    count = len(builds())
    assert finish(start(RUNNING_SUM)) == "native 4.0"
    assert len(builds()) == count

    for number, path in enumerate(sorted(cache.iterdir(), key=os.path.getsize)):
        content = path.read_bytes()  # cut short, or with a valid header and no valid code
        path.write_bytes(content[:2000] + bytes(len(content) - 2000) * (number % 2))
    assert finish(start(RUNNING_SUM)) == "native 4.0"
    assert len(builds()) > count

    count = len(builds())
    assert finish(start(RUNNING_SUM)) == "native 4.0"
    assert len(builds()) == count


def test_another_compiler_or_processor_does_not_use_the_entry(builds, tmp_path):
    other_processor = "from minigrad.compiler.native import toolchain as t; t._processor = str\n"
    finish(start(RUNNING_SUM))
    count = len(builds())
    finish(start(other_processor + RUNNING_SUM))
    assert len(builds()) == 2 * count
    with open(tmp_path / "my tools" / "cc", "a") as file:
        file.write("# a new version\n")
    finish(start(RUNNING_SUM))
    assert len(builds()) == 3 * count


def test_a_process_that_dies_while_it_stores_leaves_no_entry(builds, cache, tmp_path):
    dying = "import os; os.fsync = lambda file: os._exit(9)\n"
    finish(start(dying + RUNNING_SUM, TMPDIR=str(tmp_path)), status=9)
    assert list(cache.iterdir()) and not list(cache.glob("*.so"))
    assert running_sum("native").backend == "native"


def test_a_cache_folder_that_cannot_be_made(builds, cache):
    cache.parent.write_text("a file is in the way")
    assert running_sum("auto").backend == "native"


def test_a_read_only_cache(builds, cache, monkeypatch):
    """Permissions do not stop root, so the refusal is simulated."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "replace", refuse)
    assert running_sum("auto").backend == "native"
    assert list(cache.iterdir()) == []


def test_a_folder_that_others_can_write_to_is_not_used(builds, cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert running_sum("auto").backend == "native"
    assert list(cache.iterdir()) == []


def test_the_default_folder_is_in_the_home_and_its_oldest_entries_go(builds, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    folders = [tmp_path / base / "minigrad" for base in (".cache", "Library/Caches")]
    for folder in folders:
        folder.mkdir(0o700, parents=True)
        for age in range(CACHE_FILES):
            (folder / f"old-{age}.so").touch()
            os.utime(folder / f"old-{age}.so", (0, 10**6 - age))
    running_sum("native")
    (used,) = [folder for folder in folders if not (folder / f"old-{CACHE_FILES - 1}.so").exists()]
    assert (used / "old-0.so").exists()
    assert len(list(used.iterdir())) == CACHE_FILES


def test_the_numpy_backend_calls_no_compiler_and_writes_no_file(builds, cache, tmp_path):
    xs = mg.tensor(np.ones((3, 2, INPUTS)), requires_grad=True)
    make("rnn").compile("numpy")(xs)[0].sum().backward()
    assert not (tmp_path / "calls").read_text() and not cache.exists()


FORK = """
import os, signal, sys, threading, time
import minigrad as mg
from minigrad import nn

def train():
    nn.LSTM(3, 7).compile("native")(mg.ones(3, 2, 3))[0].sum().backward()
    print("trained")

thread = threading.Thread(target=train)
thread.start()
while thread.is_alive():
    time.sleep(0.05)
    if not (child := os.fork()):
        signal.alarm(60)
        nn.RNN(2, 2).compile("numpy")(mg.ones(3, 2, 2))[0].sum().backward()
        sys.exit()  # which runs what the parent has left for its own exit
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_fork_while_another_thread_builds_harms_neither(c_compiler, tmp_path):
    assert finish(start(FORK, XDG_CACHE_HOME=str(tmp_path))) == "trained"
