"""Ordinary ways to hold settings and bookkeeping are no obstacle, and cause no needless trace."""

import argparse
import collections
import collections.abc
import contextlib
import dataclasses
import functools
import logging
import pathlib
import types

import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.compiler.comparing import Runs


@dataclasses.dataclass
class Config:
    gain: float
    out: pathlib.Path


class Cached:
    def __init__(self, gain, out):
        self.base, self.out = gain, out

    @functools.cached_property
    def gain(self):
        return self.base


KINDS = {
    "argparse": (argparse.Namespace, lambda config: config.gain),
    "a namespace": (types.SimpleNamespace, lambda config: config.gain),
    "a dataclass": (Config, lambda config: config.gain),
    "a named tuple": (collections.namedtuple("Named", "gain out"), lambda config: config.gain),
    "a dict": (dict, lambda config: config["gain"]),
    "a UserDict": (collections.UserDict, lambda config: config["gain"]),
    "a ChainMap": (lambda **entries: collections.ChainMap(entries), lambda config: config["gain"]),
    "a cached property": (Cached, lambda config: config.gain),
}


class Trainer(nn.Module):
    def __init__(self, config, read):
        self.config, self.read, self.runs = config, read, Runs()
        self.log, self.losses, self.updates = logging.getLogger(), [], 0
        self.vocabulary = collections.Counter("abc")
        self.w = nn.Parameter([1.0])
        self.optimizer = optim.SGD([self.w], 0)

    def update(self, x):
        self.runs()
        if x.ndim != 1 or isinstance(x, collections.abc.Sequence):
            raise ValueError(f"got {x.shape}")
        with contextlib.nullcontext():
            y = mg.log(x) * self.w * self.read(self.config) * len(self.vocabulary)
        y.sum().backward()
        nn.utils.clip_grad_norm_([p for p in self.parameters() if p.requires_grad], 1)
        self.optimizer.step()
        self.zero_grad()
        return y.item()


@pytest.mark.parametrize("name", KINDS)
def test_a_trainer_with_its_config_and_its_counters(name):
    kind, read = KINDS[name]
    trainer, x = Trainer(None, read), mg.exp(mg.ones(1))
    update = mg.compile(trainer.update, "numpy")
    for gain in (2, 5):
        trainer.config = kind(gain=gain, out=pathlib.Path("runs"))
        read(trainer.config)
        for _ in range(5):
            trainer.losses.append(update(x))
            trainer.updates += 1
            assert trainer.losses[-1] == pytest.approx(3 * gain)
    assert trainer.runs.count == 2


def test_the_warning_gives_the_way_from_the_users_code():
    model = types.SimpleNamespace(log=logging.getLogger())
    with pytest.warns(UserWarning, match=r"can reach model\.log\."):
        mg.compile(lambda: model.log.debug("called"))()


def test_a_branch_on_a_tensors_name():
    w = nn.Parameter([1.0])
    fast = mg.compile(lambda x: x * w * (2 if w.name == "a" else 3) + (x.name == "a"), "numpy")
    for of_w, of_x, expected in [("a", "b", 2), ("b", "b", 3), ("b", "a", 4), ("a", "a", 3)]:
        w.named(of_w)
        assert [fast(mg.ones(1).named(of_x)).item() for _ in range(3)] == [expected] * 3
