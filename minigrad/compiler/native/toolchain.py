"""Building C with the system's compiler, and caching the libraries.

The compiler is `CC`, or else the first of `cc`, `gcc` and `clang` on the path. If `CC` is not set
and no such compiler works, it is the one in the `ziglang` wheel, which the extra `cc` installs. A
compiler is probed only once in a process, so restart Python after mending one.

Libraries are kept in `$XDG_CACHE_HOME/minigrad`, by default `~/.cache/minigrad`, or
`~/Library/Caches/minigrad` on macOS. They are keyed by source, compiler, flags and processor. The
folder is safe to delete. If it cannot be written, or others can write to it, each process builds
for itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from ...backends import CompileError
from ...files import write_atomically
from .threads import in_parallel

# No -ffast-math: it would drop NaNs, and switch off denormal numbers for the whole process.
FLAGS = ["-O2", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-fwrapv"]
CACHE_FILES = 1000  # the oldest go first; a file is about 20 kB
PATIENCE = 3.0  # seconds that a build may take in silence
PROBE = "typedef float vec __attribute__((vector_size(16)));\nvec twice(vec x) { return x + x; }\n"

# How a compiler shows that it, or a program that it ran, got SIGHUP, SIGINT, SIGKILL or SIGTERM.
STOPPED_STATUSES = (-1, -2, -9, -15, 129, 130, 137, 143)
STOPPED_MESSAGE = re.compile(r"\b(Hangup|Interrupt|Killed|Terminated)\b")

_loaded: dict[str, ctypes.CDLL] = {}


class Unavailable(CompileError):
    """The native backend does not work here, or cannot do this step. The message says why."""


class BuildFailed(Unavailable):
    """A compiler that works has failed on minigrad's own C. That must not pass in silence."""


def warn_if_build_failed(error: Unavailable) -> None:
    """Before falling back to NumPy, warn if the cause is a failed build."""
    if isinstance(error, BuildFailed):
        message = f"This step runs on NumPy, since its C could not be built: {error}."
        warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def announced_if_slow(work: str) -> Iterator[None]:
    """Say on stderr what is happening, once it has taken a few seconds."""
    message = f"minigrad: {work}. This is done once, and takes longer for a longer step."
    timer = threading.Timer(PATIENCE, lambda: print(message, file=sys.stderr, flush=True))
    with contextlib.suppress(RuntimeError):  # There may be no more threads to be had.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():  # No thread of ours may outlast the build.
            timer.join()


def settings() -> tuple[str | None, ...]:
    """The environment variables that decide which compiler is used."""
    return os.environ.get("CC"), os.environ.get("PATH")


def is_in_use() -> bool:
    """Whether this process has loaded generated C, which it does only when the user asks."""
    return bool(_loaded)


def load(*sources: str) -> list[ctypes.CDLL]:
    """Each source as a loaded library: from this process, from the cache, or newly built."""
    compilers = _compilers()
    for compiler in compilers:  # Look in the caches first, so as to probe no compiler needlessly.
        found = [_library(_key(_tuned(compiler), source)) for source in sources]
        if all(found):
            return list(filter(None, found))
    lines = sum(source.count("\n") for source in sources)
    with announced_if_slow(f"the C compiler is building {lines:,} lines"):
        working = next((each for each in compilers if not _why_broken(*each)), None)
        if not working:
            raise Unavailable("; ".join(str(_why_broken(*each)) for each in compilers))
        try:
            return _load(_tuned(working), sources)
        except BuildFailed:
            if not _why_broken(*_tuned(working)):
                raise
        return _load(working, sources)  # The compiler does not know this processor.


def _tuned(compiler: list[str]) -> list[str]:
    """The command that builds for this very processor, unless CC names one."""
    if any(word.startswith(("-march", "-mcpu")) for word in compiler):
        return compiler
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [*compiler, "-march=native" if is_x86 else "-mcpu=native"]


def _key(compiler: list[str], source: str) -> str:
    """The cache key. It includes every flag, so a generic build never hides a tuned one."""
    program = os.stat(compiler[0])
    identity = repr((compiler + FLAGS, program.st_size, program.st_mtime_ns, _processor()))
    return _digest(f"{identity}\n{source}".encode())


def _library(key: str) -> ctypes.CDLL | None:
    if key not in _loaded and (found := _cached(key)):
        _loaded[key] = found
    return _loaded.get(key)


def _load(compiler: list[str], sources: tuple[str, ...]) -> list[ctypes.CDLL]:
    keys = [_key(compiler, source) for source in sources]
    missing = {key: source for key, source in zip(keys, sources) if not _library(key)}
    built = in_parallel(lambda key: _build(compiler + FLAGS, missing[key], key), missing)
    _loaded.update(zip(missing, built))
    return [_loaded[key] for key in keys]


@functools.cache
def _why_broken(*compiler: str) -> str | None:
    """Why a compiler can build nothing, or None if it works.

    The answer is cached, because on a Mac without developer tools each try opens a dialog.
    """
    try:
        with _scratch_folder() as scratch:
            _compile([*compiler, *FLAGS], PROBE, Path(scratch, "probe.so"))
            Path(scratch, "probe.so").stat()
    except BuildFailed as error:
        return str(error)
    except OSError as error:
        return f"building with {compiler[0]} failed ({error})"
    return None


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """A temporary folder. A forked child's exit would remove a `TemporaryDirectory` mid-build."""
    folder = tempfile.mkdtemp(prefix="minigrad-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _compilers() -> list[list[str]]:
    """The commands to try: that in CC alone, or else the system's and then that of `ziglang`."""
    if os.name != "posix" or sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise Unavailable("it needs CPython on 64-bit Linux, macOS or another Unix")
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise Unavailable(f"CC is not a command ({error})") from error
    names = chosen[:1] or ["cc", "gcc", "clang"]
    path = next(filter(None, map(shutil.which, names)), None)
    found = [[os.path.abspath(path), *chosen[1:]]] if path else []
    if not chosen and (zig := _zig()):
        found.append([zig, "cc"])
    if found:
        return found
    if chosen:
        raise Unavailable(f"CC names {chosen[0]}, which was not found; correct it, or unset it")
    raise Unavailable("no C compiler was found; install gcc or clang, or minigrad's extra 'cc'")


def _zig() -> str | None:
    """The program in the `ziglang` wheel, which holds a clang and a linker."""
    package = importlib.util.find_spec("ziglang")
    if not (package and package.origin):
        return None
    return shutil.which("zig", path=os.path.dirname(package.origin))


@functools.cache
def _processor() -> str:
    """A description of the processor for the cache key, since machines may share a home folder."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            lines = file.read(8192).split("\n\n")[0].splitlines()
        if found := [x for x in lines if x.startswith(("model", "flags", "Features", "CPU part"))]:
            return "\n".join(found)
    except OSError:
        pass
    return f"{platform.machine()} {platform.node()}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def cache_folder() -> Path | None:
    """The user's own folder for built code. None if there is none that only they can write to."""
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError, RuntimeError):
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        if not base.is_absolute():
            base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
        folder = base / "minigrad"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            return folder
    return None


def _entries(prefix: str = "") -> list[Path]:
    """The libraries in the cache folder whose names start with `prefix`."""
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            names = os.listdir(folder)
            return [folder / x for x in names if x.startswith(prefix) and x.endswith(".so")]
    return []


def _cached(key: str) -> ctypes.CDLL | None:
    """The library from the cache folder, or None.

    Loading a damaged library could crash, so its name ends in a digest that is checked first.
    """
    for path in _entries(f"{key}-"):
        with contextlib.suppress(OSError):
            if path.stem.endswith(_digest(path.read_bytes())):
                return ctypes.CDLL(str(path))
            path.unlink()
    return None


def _build(command: list[str], source: str, key: str) -> ctypes.CDLL:
    try:
        with _scratch_folder() as scratch:
            built = Path(scratch, f"{key}.so")
            _compile(command, source, built)
            _store(key, built.read_bytes())
            return _cached(key) or ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildFailed(f"building with {command[0]} failed ({error})") from error


def _compile(command: list[str], source: str, built: Path) -> None:
    built.with_suffix(".c").write_text(source, "utf-8")
    files = ["-o", str(built), str(built.with_suffix(".c")), "-lm"]
    # Messages are to be in English, and zig is to keep no copy of each build in its own cache.
    environment = os.environ | {"LC_ALL": "C", "ZIG_LOCAL_CACHE_DIR": str(built.parent)}
    for _ in range(2):  # a build that was stopped from outside gets one more try
        result = subprocess.run(
            [*command, *files],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
        )
        if not result.returncode:
            return
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        if result.returncode not in STOPPED_STATUSES and not STOPPED_MESSAGE.search(result.stderr):
            raise BuildFailed(f"{command[0]} failed ({reason})")
    raise RuntimeError(  # Not `Unavailable`, which would be remembered as final.
        f"The C compiler {command[0]} was interrupted or killed ({reason}), perhaps for lack of "
        "memory. Run this again, or use backend='numpy'."
    )


def _store(key: str, content: bytes) -> None:
    if folder := cache_folder():
        with contextlib.suppress(OSError):  # a read-only cache only costs a build next time
            write_atomically(folder / f"{key}-{_digest(content)}.so", content)
            if len(files := _entries()) > CACHE_FILES:
                for path in sorted(files, key=os.path.getmtime)[:-CACHE_FILES]:
                    path.unlink()
