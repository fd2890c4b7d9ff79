"""Output: a file that is either whole or untouched, and text that any console can print."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PARTIAL = ".minigrad-{}.partial"  # a file that is being written

IN_ASCII = str.maketrans({
    "δ": "d", "∂": "d", "σ": "sigmoid", "Σ": "sum", "⊙": "*", "×": "x", "−": "-", "²": "^2",
    "³": "^3", "ᵀ": "^T", "…": "...", "∞": "inf", "≠": "!=", "≤": "<=", "≥": ">=", "∧": "and",
    "∨": "or", "⟦": "[[", "⟧": "]]", "≈": "~", "′": "'", "⁽": "^(", "⁾": ")", "ˢ": "s",
    **dict(zip("⁰¹⁴⁵⁶⁷⁸⁹", "01456789")),
})  # fmt: skip


def printable(text: str) -> str:
    """`text`, with its signs spelt in ASCII if standard output's encoding lacks any of them."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def checked_target(path: str | os.PathLike[str]) -> Path:
    """The file that `path` names, after following links. Raises if it cannot be a file."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {target.parent} first.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Add a file name.")
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write beside `path`, then rename. A failure or an interrupt leaves an earlier file whole."""
    target = checked_target(path)
    for partial in target.parent.glob(PARTIAL.format("*")):
        _remove_if_abandoned(partial)
    try:
        while not _try_to_write(target, content):
            pass
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _try_to_write(target: Path, content: bytes) -> bool:
    """Write a partial file and rename it. Return False if that has to be tried again.

    Another writer may take the partial file for an abandoned one and remove it, in the moment
    before it is locked or after it is closed.
    """
    partial = target.with_name(PARTIAL.format(secrets.token_hex(8)))
    try:
        with open(partial, "xb") as file:
            if sys.platform != "win32":
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, target)
        except FileNotFoundError:
            if partial.exists():
                raise
            return False
        return True
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_if_abandoned(partial: Path) -> None:
    """Remove a partial file that a killed process left behind.

    A live writer's file is safe: it is locked, or on Windows it is open and so cannot be removed.
    """
    with suppress(OSError):
        if sys.platform != "win32":
            with open(partial, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        partial.unlink()
