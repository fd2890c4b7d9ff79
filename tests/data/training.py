"""A small training run that can stop and continue.

    python -m tests.data.training TARGET STEPS [SOURCE [BACKEND]]

trains up to STEPS updates, from the checkpoint SOURCE if one is given, and saves to TARGET.
checkpoint_v1.safetensors is the result of three updates. It stands for the files that users
already have, so it is never written again: a new format gets a new file beside it.
"""

import sys

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim


class Model(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(4, 3)
        self.rnn = nn.LSTM(3, 5, 2, dropout=0.3, recurrent_dropout=0.3)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 4))

    def forward(self, ids, state=None):
        outputs, state = self.rnn(self.embed(ids), state)
        return self.head(outputs), state


def train(target, steps, source=None, backend=None):
    mg.manual_seed(0 if source is None else 1)  # a resumed run must owe nothing to the seed
    model = Model() if backend is None else Model().compile(backend)
    optimiser, done, state = optim.AdamW(model.parameters(), lr=0.05), 0, None
    if source is not None:
        checkpoint = mg.load(source)
        model.load_state_dict(checkpoint["model"])
        optimiser.load_state_dict(checkpoint["optimizer"])
        mg.set_rng_state(checkpoint["rng"])
        done, state = checkpoint["step"], checkpoint["state"]

    for _ in range(done, int(steps)):
        ids = (mg.rand(4, 3) * 4).astype(int)
        logits, state = model(ids[:-1], mg.detach(state))
        optimiser.zero_grad()
        F.cross_entropy(logits, ids[1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimiser.step()
        optimiser.lr *= 0.5

    checkpoint = {"model": model.state_dict(), "optimizer": optimiser.state_dict()}
    mg.save({**checkpoint, "rng": mg.get_rng_state(), "step": int(steps), "state": state}, target)


if __name__ == "__main__":
    train(*sys.argv[1:])
