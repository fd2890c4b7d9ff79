"""A user's script for mypy, never run. It must flag the lines marked as wrong, and no other."""

import numpy as np
from typing_extensions import assert_type

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim

Pair = tuple[Tensor, Tensor]


class Leaky(nn.Cell):
    state_names = ("h", "m")

    def initial_state(self, batch_size: int) -> Pair:
        return mg.zeros(batch_size, self.hidden_size), mg.ones(batch_size, self.hidden_size)

    def forward(self, x: Tensor, state: Pair) -> Pair:
        return state[0] + x, state[1]


class Model(nn.Module):
    def __init__(self) -> None:
        self.rnn, self.head = nn.GRU(3, 8), nn.Linear(8, 1)
        self.later = nn.ModuleList()

    def forward(self, x: Tensor, state: Tensor | None = None) -> Pair:
        outputs, state = self.rnn(x, state)
        return self.head(outputs), state


def step(x: Tensor, h: Tensor) -> Pair:
    return x + h, h


t, array = mg.randn(5, 2, 3), np.ones((5, 2, 3))
lstm, gru, linear, model = nn.LSTM(3, 8), nn.GRU(3, 8), nn.Linear(3, 8), Model()
cell, stack = nn.LSTMCell(3, 8), nn.Sequential(linear, nn.Tanh())
cube = mg.primitive("cube", lambda x: x**3, lambda g, y, x: 3 * g * x**2)
(run,) = mg.history(t)

# Results have their real types. `assert_type` fails for Any.
assert_type(mg.exp(t), Tensor)
assert_type(mg.exp(array), np.ndarray)
assert_type(mg.sum(linear.weight), Tensor)
assert_type(mg.softmax(t, -1), Tensor)
assert_type(mg.maximum(0, t), Tensor)
assert_type(mg.where(t > 0, t, 0), Tensor)
assert_type(mg.stack([t, t]), Tensor)
assert_type(mg.split(t, 2), list[Tensor])
assert_type(1 - t.exp().sum(0).T[0] @ array * (1, 2), Tensor)
assert_type(mg.grad(t, [t]), tuple[Tensor, ...])
assert_type(mg.detach((t, t)), Pair)
assert_type(cube(t), Tensor)
assert_type(linear(array), Tensor)
assert_type(nn.LayerNorm(3)(t), Tensor)
assert_type(stack[:1](t), Tensor)
assert_type(nn.ModuleList([linear])[0](t), Tensor)
assert_type(cell(t, (t, array)), Pair)
assert_type(cell.initial_state(2), Pair)
assert_type(cell.hidden_size, int)
assert_type(nn.GRUCell(3, 8)(t, t), Tensor)
assert_type(Leaky(3, 3)(t), Pair)
assert_type(lstm.compile().eval()(t, lengths=[5, 2]), tuple[Tensor, Pair])
assert_type(gru(t, array), Pair)
assert_type(nn.RNN(3, 8, nonlinearity="relu", bias=False)(t), Pair)
assert_type(nn.Recurrent(Leaky, 3, 3)(t), tuple[Tensor, Pair])
assert_type(lstm.weight_hh_l0, nn.Parameter)
assert_type(model(t), Pair)
assert_type(mg.scan(step, t, 0.0), Pair)
assert_type(next(mg.truncated(model, array, 2)), tuple[Tensor, slice])
assert_type(next(mg.truncated(lstm, t, 2)), tuple[Tensor, slice])
assert_type(F.cross_entropy(t, [[0, 1]], reduction="none"), Tensor)
assert_type(run.grads["h"], np.ndarray)

# Habits that raise no alarm.
for p in model.parameters():
    p -= 0.1 * p.grad
linear.bias.data[:] = 0
stack[0].weight.grad = None
outputs, (h, c) = nn.Sequential(linear, lstm)(t)
t.maximum(0).backward()

# A misspelt name.
mg.expp(t)  # wrong
mg.exp(t).backwards()  # wrong
t.sum().backwards()  # wrong
t.grad.summ()  # wrong
linear(t).rellu()  # wrong
linear.bias.dta[0] = 1  # wrong
lstm.compil()  # wrong
mg.truncated(gru, t, 2).state.detatch()  # wrong
run.plot_gate()  # wrong
mg.draw(t).safe("graph.png")  # wrong
optim.Adam(model.parameters()).stepp()  # wrong

# A wrong keyword.
t.sum(dim=0)  # wrong
t.mean(0, keepdim=True)  # wrong
mg.max(t, dim=0)  # wrong
mg.logsumexp(t, dim=0)  # wrong
mg.concatenate([t, t], dim=0)  # wrong
mg.zeros(3, require_grad=True)  # wrong
lstm(t, length=[5, 2])  # wrong
cell(t, hx=None)  # wrong
model(t, stat=None)  # wrong
F.mse_loss(t, t, masks=t)  # wrong
nn.LSTM(3, 8, bidirectionnal=True)  # wrong
nn.LSTM(3, 8, variant="textbook")  # wrong
nn.GRU(3, 8, forget_bias=1.0)  # wrong
nn.RNN(3, 8, batchfirst=True)  # wrong

# A layer's pair as a tensor, and a tensor as a pair.
lstm(t).sum()  # wrong
lstm(t)[1].sum()  # wrong
linear(gru(t))  # wrong
stack(gru(t))  # wrong
gru(gru(t))  # wrong
F.mse_loss(gru(t), t)  # wrong
mg.tanh(gru(t))  # wrong
mg.mean(gru(t))  # wrong
t - gru(t)  # wrong
lstm(t, t)  # wrong
cell(t, t)  # wrong

# A PyTorch name, which has only a hint.
mg.cat([t, t])  # wrong
t.unsqueeze(0)  # wrong
F.relu(t)  # wrong
nn.CrossEntropyLoss()  # wrong
nn.init.zeros_(t)  # wrong
mg.gelu(t, "erf")  # wrong
assert_type(mg.einsum("ij,j", np.eye(2), t), Tensor)
assert_type(mg.pad(mg.dot(np.eye(2), t), 1), Tensor)

# A wrong choice.
mg.draw(t, view="step")  # wrong
lstm.compile("c")  # wrong
mg.scan(step, t, t, backend="jit")  # wrong
F.mse_loss(t, t, reduction="average")  # wrong
nn.RNN(3, 8, nonlinearity="gelu")  # wrong
nn.RNNCell(3, 8, nonlinearity="gelu")  # wrong
nn.GRU(3, 8, variant="keras")  # wrong
nn.GRUCell(3, 8, variant="keras")  # wrong
run.jacobian(3, "first")  # wrong
nn.Recurrent(cell, 3, 8)  # wrong
