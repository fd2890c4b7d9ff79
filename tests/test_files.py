"""Writers that are killed, and writers that meet."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from minigrad.files import write_atomically
from tests.compiler.processes import finish, start

DIES = """
import os, sys
from minigrad.files import write_atomically
setattr(os, sys.argv[1], lambda *arguments: os._exit(9))
write_atomically(sys.argv[2], b"lost")
"""


def test_what_killed_writers_leave_does_not_pile_up(tmp_path):
    (tmp_path / ".download.partial").write_bytes(b"not ours")
    write_atomically(tmp_path / "fsync", b"earlier")
    for call in ["fsync", "replace"]:
        finish(start(DIES, call, tmp_path / call), status=9)
        assert len(os.listdir(tmp_path)) == 3
    write_atomically(tmp_path / "last", b"")
    assert sorted(os.listdir(tmp_path)) == [".download.partial", "fsync", "last"]
    assert (tmp_path / "fsync").read_bytes() == b"earlier"


@pytest.mark.parametrize(("call", "is_held"), [("fsync", True), ("replace", False)])
def test_a_writer_survives_another_that_starts_meanwhile(call, is_held, tmp_path, monkeypatch):
    def after_another_writer(*arguments):
        monkeypatch.undo()
        write_atomically(tmp_path / "second", b"2")
        assert len(list(tmp_path.glob(".*"))) == is_held
        getattr(os, call)(*arguments)

    monkeypatch.setattr(os, call, after_another_writer)
    write_atomically(tmp_path / "first", b"1")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"first": b"1", "second": b"2"}


@pytest.mark.skipif(os.name != "posix", reason="Windows refuses two renames onto one file at once")
def test_many_writers_of_one_file(tmp_path):
    contents = [bytes([number]) * 10_000 for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_atomically, [tmp_path / "file"] * 100, contents))
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_bytes() in contents
