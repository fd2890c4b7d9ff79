"""Building C with the system's compiler, and keeping the results in the user's cache folder."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...backends import CompileError
from ...files import write_atomically
from .threads import side_by_side

# No -ffast-math: it would drop NaNs, and switch off denormal numbers for the whole process.
FLAGS = ["-O2", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast", "-fwrapv"]
CACHE_FILES = 1000  # the oldest go first; a file is about 20 kB
PROBE = "typedef float vec __attribute__((vector_size(16)));\nvec twice(vec x) { return x + x; }\n"

# How a compiler shows that it, or a program that it ran, got SIGHUP, SIGINT, SIGKILL or SIGTERM.
STOPPED_STATUSES = (-1, -2, -9, -15, 129, 130, 137, 143)
STOPPED_MESSAGE = re.compile(r"\b(Hangup|Interrupt|Killed|Terminated)\b")

_loaded: dict[str, ctypes.CDLL] = {}


class Unavailable(CompileError):
    """The native backend cannot be had here, or cannot do this step. The message says why."""


def settings() -> tuple[str | None, ...]:
    """The environment's say in which compiler is used."""
    return os.environ.get("CC"), os.environ.get("PATH")


def is_in_use() -> bool:
    """Whether this process has run C of its own, which it does only when the user asks."""
    return bool(_loaded)


def load(*sources: str) -> list[ctypes.CDLL]:
    """Each source as a loaded library: from this process, from the cache, or newly built."""
    compiler = _compiler()
    if not any(word.startswith(("-march", "-mcpu")) for word in compiler):
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        with contextlib.suppress(Unavailable):  # the compiler may not know this processor
            return _load(compiler, ["-march=native" if is_x86 else "-mcpu=native", *FLAGS], sources)
    return _load(compiler, FLAGS, sources)


def _load(compiler: list[str], flags: list[str], sources: tuple[str, ...]) -> list[ctypes.CDLL]:
    """Every flag is in the key, so a build for no processor in particular hides no better one."""
    command, program = compiler + flags, os.stat(compiler[0])
    identity = repr((command, program.st_size, program.st_mtime_ns, _processor()))
    keys = [_digest(f"{identity}\n{source}".encode()) for source in sources]
    _loaded.update({key: found for key in keys if key not in _loaded and (found := _cached(key))})
    if missing := {key: source for key, source in zip(keys, sources) if key not in _loaded}:
        if fault := _fault(*compiler):
            raise Unavailable(fault)
        built = side_by_side(lambda key: _build(command, missing[key], key), missing)
        _loaded.update(zip(missing, built))
    return [_loaded[key] for key in keys]


@functools.cache
def _fault(*compiler: str) -> str | None:
    """Why a compiler can build nothing, if so. It is asked once: on a Mac, that opens a dialog."""
    try:
        with _scratch_folder() as scratch:
            _compile([*compiler, *FLAGS], PROBE, Path(scratch, "probe.so"))
    except Unavailable as error:
        return str(error)
    except OSError as error:
        return f"building with {compiler[0]} failed ({error})"
    return None


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """A `TemporaryDirectory` would also be removed when a forked child exits, in mid-build."""
    folder = tempfile.mkdtemp(prefix="minigrad-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _compiler() -> list[str]:
    if os.name != "posix" or sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise Unavailable("it needs CPython on 64-bit Linux, macOS or another Unix")
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise Unavailable(f"CC is not a command ({error})") from error
    for name in chosen[:1] or ["cc", "gcc", "clang"]:
        if path := shutil.which(name):
            return [os.path.abspath(path), *chosen[1:]]
    missing = f"CC names {chosen[0]}, which was not found" if chosen else "no C compiler was found"
    raise Unavailable(f"{missing}; install gcc or clang, or set CC")


@functools.cache
def _processor() -> str:
    """What tells processors apart, since machines may share a home folder."""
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


def _cached(key: str) -> ctypes.CDLL | None:
    """A file's name ends in the digest of its content: loading a damaged library could crash."""
    folder = cache_folder()
    for path in folder.glob(f"{key}-*.so") if folder else ():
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
        raise Unavailable(f"building with {command[0]} failed ({error})") from error


def _compile(command: list[str], source: str, built: Path) -> None:
    built.with_suffix(".c").write_text(source, "utf-8")
    files = ["-o", str(built), str(built.with_suffix(".c")), "-lm"]
    for _ in range(2):  # a build that was stopped from outside gets one more try
        result = subprocess.run(
            [*command, *files],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"LC_ALL": "C"},  # messages in English
        )
        if not result.returncode:
            return
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        if result.returncode not in STOPPED_STATUSES and not STOPPED_MESSAGE.search(result.stderr):
            raise Unavailable(f"{command[0]} failed ({reason})")
    raise RuntimeError(  # not Unavailable, which callers remember
        f"The C compiler {command[0]} was interrupted or killed ({reason}), perhaps for lack of "
        "memory. Run this again, or use backend='numpy'."
    )


def _store(key: str, content: bytes) -> None:
    if folder := cache_folder():
        with contextlib.suppress(OSError):  # a read-only cache only costs a build next time
            write_atomically(folder / f"{key}-{_digest(content)}.so", content)
            files = sorted(folder.glob("*.so"), key=os.path.getmtime)
            for path in files[:-CACHE_FILES]:
                path.unlink()
