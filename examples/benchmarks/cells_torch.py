"""The eight cells as PyTorch loops. What needs no state is done first, for all steps at once."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from cell_cases import CellCase, Contender
from torch import Tensor

Weights = dict[str, Tensor]


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def selective(w: Weights, us: Tensor, deltas: Tensor, bs: Tensor, cs: Tensor) -> Tensor:
    """h is kept transposed, so that its long axis is last."""
    rates = -w["A"].exp().T.contiguous()
    h, ys = us.new_zeros(us.shape[1], *rates.shape), []
    inputs = deltas[:, :, None], (deltas * us)[:, :, None], bs[..., None], cs[:, :, None]
    for delta, u, b, c in zip(*inputs):
        h = torch.baddbmm((delta * rates).exp() * h, b, u)
        ys.append(torch.bmm(c, h))
    return torch.stack(ys)


def mlstm(w: Weights, xs: Tensor) -> Tensor:
    """Each head of each sequence is a row of the batch, and C is kept transposed."""
    log_is = linear(w, "input_gate", xs).flatten(1)[..., None, None]
    log_fs = F.logsigmoid(linear(w, "forget_gate", xs)).flatten(1)[..., None, None]
    steps, rows = log_is.shape[:2]
    qs, ks, vs = (
        linear(w, name, xs).view(steps, rows, 1, -1) for name in ("query", "key", "value")
    )
    size = qs.shape[-1]
    m, maxima = xs.new_zeros(rows, 1, 1), []
    for log_i, log_f in zip(log_is, log_fs):
        maxima.append(m := torch.maximum(log_f + m, log_i))
    ms = torch.stack(maxima)
    fs = (log_fs + torch.cat([torch.zeros_like(ms[:1]), ms[:-1]]) - ms).exp()
    C, n, reads, ns = xs.new_zeros(rows, size, size), xs.new_zeros(rows, 1, size), [], []
    for q, ik, v, f in zip(qs, (log_is - ms).exp() / size**0.5 * ks, vs, fs):
        C, n = torch.baddbmm(f * C, ik.mT, v), torch.addcmul(ik, f, n)
        reads.append(torch.bmm(q, C))
        ns.append(n)
    scales = torch.maximum((torch.stack(ns) * qs).sum(-1, keepdim=True).abs(), (-ms).exp())
    return torch.stack(reads) / scales


def delta(w: Weights, xs: Tensor) -> Tensor:
    """S is kept transposed, so that the vectors are rows."""
    qs, ks, vs = (linear(w, name, xs)[:, :, None] for name in ("query", "key", "value"))
    ks = ks / ks.norm(dim=-1, keepdim=True)
    betas = linear(w, "rate", xs).sigmoid()[..., None]
    S, ys = xs.new_zeros(xs.shape[1], qs.shape[-1], qs.shape[-1]), []
    for q, k, v, beta_k in zip(qs, ks, vs, (betas * ks).mT):
        S = torch.baddbmm(S, beta_k, torch.baddbmm(v, k, S, alpha=-1))
        ys.append(torch.bmm(q, S))
    return torch.stack(ys)


def attention(w: Weights, xs: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    batch, _, hidden = keys.shape
    from_x, from_context = w["gru.weight_ih"].split([xs.shape[-1], hidden], dim=1)
    h, ys = xs.new_zeros(batch, hidden), []
    for u in F.linear(xs, from_x, w["gru.bias_ih"]):
        scores = (keys + linear(w, "query", h)[:, None]).tanh_() @ w["score"]
        context = torch.bmm(scores.softmax(-1)[:, None], values).squeeze(1)
        u_rz, u_n = torch.addmm(u, context, from_context.T).split(2 * hidden, -1)
        v_rz, v_n = F.linear(h, w["gru.weight_hh"], w["gru.bias_hh"]).split(2 * hidden, -1)
        r, z = (u_rz + v_rz).sigmoid().chunk(2, -1)
        ys.append(h := torch.lerp(torch.addcmul(u_n, r, v_n).tanh(), h, z))
    return torch.stack(ys)


def crf(w: Weights, es: Tensor) -> Tensor:
    alpha, ys = torch.zeros_like(es[0]), []
    for e in es:
        ys.append(alpha := torch.logsumexp(alpha[:, :, None] + w["A"], 1) + e)
    return torch.stack(ys)


def spiking(w: Weights, xs: Tensor) -> Tensor:
    us, recurrent = linear(w, "from_input", xs), w["from_spikes.weight"].T
    s, v, ys = torch.zeros_like(us[0]), torch.zeros_like(us[0]), []
    for u in us:
        v = torch.addcmul(torch.addmm(u, s, recurrent), v, 1 - s.detach(), value=0.9)
        soft = (4 * (v - 1)).sigmoid()
        ys.append(s := soft - soft.detach() + (v > 1))
    return torch.stack(ys)


def block_diagonal(w: Weights, xs: Tensor) -> Tensor:
    """The heads come before the batch, so that no step swaps axes."""
    heads, size, _ = w["R"].shape
    us = linear(w, "from_input", xs).unflatten(-1, (heads, -1)).transpose(1, 2)
    h = c = xs.new_zeros(heads, xs.shape[1], size)
    ys = []
    for u in us:
        i, f, g, o = torch.baddbmm(u, h, w["R"]).chunk(4, -1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        ys.append(h := o.sigmoid() * c.tanh())
    return torch.stack(ys)


def ttt(w: Weights, xs: Tensor) -> Tensor:
    """Each head of each sequence is a row of the batch, and W is kept transposed."""

    def model(W: Tensor, x: Tensor) -> Tensor:
        return x + F.layer_norm(torch.bmm(x, W), x.shape[-1:])

    rates = linear(w, "rate", xs).sigmoid().flatten(1)[..., None]
    qs, ks, vs = (linear(w, x, xs).view(*rates.shape, -1) for x in ("query", "key", "value"))
    W, ys = w["start"].mT.repeat(xs.shape[1], 1, 1), []
    for q, k, v, rate in zip(qs, ks, vs, rates):
        loss = (rate * (model(W, k) - v).square().sum(-1)).sum()
        W = W - torch.autograd.grad(loss, W, create_graph=True)[0]
        ys.append(model(W, q))
    return torch.stack(ys)


MODELS: dict[str, Any] = {
    "selective": selective,
    "mLSTM": mlstm,
    "delta": delta,
    "attention": attention,
    "CRF": crf,
    "spiking": spiking,
    "block-diagonal": block_diagonal,
    "TTT": ttt,
}


def contender(case: CellCase) -> Contender:
    w = {name: torch.tensor(value, requires_grad=True) for name, value in case.weights.items()}
    inputs = [torch.tensor(each, requires_grad=True) for each in case.inputs]

    def run() -> list[Any]:
        loss = MODELS[case.kind](w, *inputs).square().sum()
        return [loss.item(), *torch.autograd.grad(loss, [*w.values(), *inputs])]

    return run
