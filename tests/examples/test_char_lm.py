"""The character model: its text files, its checkpoints and its samples."""

import os
import signal
import sys
import time
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from tests.cases import enough

ENGLISH = "the quick brown fox\njumps over the lazy dog\n" * 200  # 4 updates an epoch
JAPANESE = "春は名のみの風の寒さや。\n谷の鶯、歌は思えど。\n" * 300
SMALL = ["--text", "text.txt", "--units", "16", "--sample", "30"]


@pytest.fixture
def char_lm(example, monkeypatch):
    """The script without its pictures, which take longer than a small training."""
    Path("text.txt").write_text(ENGLISH, encoding="utf-8")
    for name in ("plot", "save", "look_inside"):
        monkeypatch.setattr(example("char_lm"), name, lambda *_: None)
    return example("char_lm")


def checkpoints(folder="output"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def contents(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return mg.load(path)


def test_it_learns_the_default_text_and_pictures_the_model(example, monkeypatch, report):
    monkeypatch.setattr(example("char_lm"), "PASSAGE", 60)  # each plotted character takes time
    scores = example("char_lm").main(["--units", "32", "--epochs", "1", "--sample", "30"])
    assert scores["LSTM"] < scores["pair counts"] < scores["character counts"]
    assert "A sample at temperature 0.7" in report(5)


def test_it_finds_the_unit_that_follows_quotes_or_else_the_slowest(char_lm):
    flickering, quoted, slow = [1, -1] * 4, [0, 0, -1, -1, -1, 0, 0, 0], range(8)
    h = np.array([np.ones(8), flickering, quoted, slow]).T
    assert char_lm.telling_unit(h, 'a "bc" d') == 2
    assert char_lm.telling_unit(h, "abcdefgh") == 3


def test_it_learns_japanese_and_writes_it_back(char_lm, report, no_c_compiler):
    Path("text.txt").write_text(JAPANESE, encoding="utf-8-sig", newline="\r\n")
    options = ["--epochs", "25", "--temperature", "0", "--prompt", "谷の鶯"]
    scores = char_lm.main([*SMALL, *options])
    assert scores["LSTM"] < scores["pair counts"]
    assert "谷の鶯、歌は思えど。\n春は名のみの風の寒さや。\n" in report(0)


def test_the_shortest_text_that_it_takes(char_lm, no_c_compiler):
    Path("text.txt").write_text(JAPANESE[:1000], encoding="utf-8")
    assert np.isfinite(char_lm.main([*SMALL, "--epochs", "1"])["LSTM"])


def test_the_held_out_text_is_not_trained_on(char_lm, no_c_compiler):
    Path("text.txt").write_text("ab" * 900 + "cd" * 100)
    assert char_lm.main([*SMALL, "--epochs", "20"])["LSTM"] > np.log(2)


@pytest.mark.parametrize(
    ("saved", "named", "newline"),
    [
        ("utf-8", "utf-8", "\n"),
        ("utf-8-sig", "utf-8", "\r\n"),
        ("utf-16", "utf-16", "\r\n"),
        ("cp932", "cp932", "\r"),
    ],
)
def test_every_way_to_save_a_text_reads_the_same(char_lm, saved, named, newline):
    Path("text.txt").write_text(JAPANESE, encoding=saved, newline=newline)
    assert char_lm.read_text(Path("text.txt"), named) == JAPANESE


def test_a_separate_voicing_mark_joins_its_kana(char_lm):
    Path("text.txt").write_text(unicodedata.normalize("NFD", JAPANESE), encoding="utf-8")
    assert char_lm.read_text(Path("text.txt"), "utf-8") == JAPANESE


@pytest.mark.parametrize(
    ("content", "options", "cure"),
    [
        (b"", [], "0 characters: give a text of 1000 or more"),
        (b"x" * 999, [], "999 characters"),
        (JAPANESE.encode("cp932"), [], "--encoding cp932"),
        (ENGLISH.encode("utf-16"), [], "utf-16"),
        (ENGLISH.encode("utf-16-le"), [], "is not utf-8 text"),
        (JAPANESE.encode(), ["--encoding", "ascii"], "is not ascii text"),
        (b"", ["--encoding", "japanese"], "try utf-8"),
        (b"", ["--text", "missing.txt"], "cannot read missing.txt"),
        (b"", ["--text", "."], "give --text a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_the_cure(char_lm, refusal, content, options, cure):
    Path("text.txt").write_bytes(content)
    assert cure in refusal("char_lm", *SMALL, *options)
    assert not checkpoints()


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_samples_follow_the_tempered_distribution(char_lm, temperature):
    chances = np.array([0.6, 0.3, 0.1])
    logits = mg.tensor(np.log(chances)[None, None])
    drawn = char_lm.sample(lambda *_: (logits, None), np.array([0]), 4000, temperature)
    expected = chances ** (1 / temperature)
    np.testing.assert_allclose(np.bincount(drawn) / 4000, expected / expected.sum(), atol=0.025)


def test_more_epochs_continue_exactly_and_fewer_undo_nothing(char_lm, capsys):
    char_lm.main([*SMALL, "--epochs", "3", "--out", "straight"])
    char_lm.main([*SMALL, "--epochs", "1"])
    char_lm.main([*SMALL, "--epochs", "3"])
    assert "Resuming after update 4." in capsys.readouterr().out
    np.testing.assert_equal(contents("output"), contents("straight"))
    before = checkpoints()
    char_lm.main([*SMALL, "--epochs", "1"])
    assert "after epoch 3" in capsys.readouterr().out
    assert checkpoints() == before


@enough(saves=[2])
@pytest.mark.parametrize(("saves", "resumed"), [(1, 2), (2, 4), (3, 6)])
def test_an_interruption_while_saving_resumes_exactly(char_lm, monkeypatch, capsys, saves, resumed):
    monkeypatch.setattr(char_lm, "SAVE_EVERY", 2)
    char_lm.main([*SMALL, "--epochs", "2", "--out", "straight"])
    allowed = [os.replace] * saves

    def replace(source, target):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        char_lm.main([*SMALL, "--epochs", "2"])
    char_lm.main([*SMALL, "--epochs", "2"])
    assert f"Resuming after update {resumed}." in capsys.readouterr().out
    np.testing.assert_equal(contents("output"), contents("straight"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_it_politely_and_keeps_the_checkpoint(char_lm, launch):
    # A child inherits an ignored SIGINT, as when the tests run in the background, but no handler.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = launch("char_lm", *SMALL, "--epochs", "200")
    signal.signal(signal.SIGINT, previous)
    while not checkpoints() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == 130
    assert "The same command continues" in errors
    assert "Traceback" not in errors
    assert len(contents("output")["losses"]) >= 4


def test_other_text_or_settings_never_touch_a_checkpoint(char_lm, no_c_compiler):
    char_lm.main([*SMALL, "--epochs", "1"])
    first = checkpoints()
    char_lm.main([*SMALL, "--epochs", "2", "--units", "8"])
    char_lm.main([*SMALL, "--epochs", "2", "--seed", "1"])
    Path("text.txt").write_text(ENGLISH[::-1])  # the same name, length and alphabet
    char_lm.main([*SMALL, "--epochs", "2"])
    assert len(checkpoints()) == 4
    assert first.items() <= checkpoints().items()


def test_a_damaged_checkpoint_is_reported_and_left_alone(char_lm, refusal):
    char_lm.main([*SMALL, "--epochs", "1"])
    ((name, whole),) = checkpoints().items()
    Path("output", name).write_bytes(whole[:-100])
    assert "move it away" in refusal("char_lm", *SMALL)
    assert checkpoints() == {name: whole[:-100]}


def test_a_new_process_resumes_exactly_on_a_terminal_without_japanese(char_lm, launch):
    """It has compiled nothing yet, unlike the process that trained straight through."""
    # This makes 2 updates an epoch, and a short passage to plot.
    Path("text.txt").write_text(JAPANESE[:2400], encoding="utf-8")
    char_lm.main([*SMALL, "--epochs", "2", "--out", "straight"])
    char_lm.main([*SMALL, "--epochs", "1"])
    process = launch("char_lm", *SMALL, "--epochs", "2", PYTHONIOENCODING="ascii")
    printed, errors = process.communicate()
    assert "Resuming after update 2." in printed and process.returncode == 0, errors
    assert "????" in printed
    np.testing.assert_equal(contents("output"), contents("straight"))
