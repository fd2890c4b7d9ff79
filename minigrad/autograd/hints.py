"""What to write in place of the PyTorch names that minigrad lacks."""

from __future__ import annotations

from typing import NoReturn

# Each key lists names that get the same advice, in which {} stands for the name. `t` is a tensor.
INSTEAD = {
    "mg.cat mg.concat": "mg.concatenate(tensors, axis)",
    "mg.unsqueeze t.unsqueeze": "t.expand_dims(axis)",
    "t.view mg.flatten t.flatten": "t.reshape(shape), or t.ravel() for one axis",
    "mg.permute t.permute t.t": "t.transpose(axes), or t.T",
    "t.expand t.expand_as": "t.broadcast_to(shape)",
    "mg.chunk t.chunk": "t.split(number_of_parts, axis)",
    "mg.unbind t.unbind": "list(t)",
    "mg.clamp t.clamp": "t.clip(min, max)",
    "mg.mm mg.bmm t.mm t.bmm t.matmul": "a @ b",
    "mg.pow t.pow": "a ** b",
    "mg.gather t.gather": "mg.take_along_axis(t, indices, axis)",
    "mg.repeat_interleave t.repeat_interleave": "t.repeat(repeats, axis)",
    "t.masked_fill": "mg.where(mask, value, t)",
    "mg.clone t.clone": "t.copy()",
    "t.float t.double t.long t.to": 't.astype(dtype), as in t.astype("float32")',
    "t.contiguous t.cpu t.cuda": "the tensor as it is: there are no devices or memory layouts",
    "t.dim": "t.ndim",
    "t.numel": "t.size",
    "t.tolist": "t.numpy().{}()",
    "t.requires_grad_": "t.requires_grad = True",
    "t.add_ t.sub_ t.mul_ t.copy_ t.fill_ t.zero_": "an assignment to t.data",
    "t.norm t.sign t.isnan t.expm1 t.tril t.triu t.roll t.tile t.multinomial": "mg.{}(t, ...)",
    "t.uniform_ t.normal_": "nn.init.{}(t, ...)",
    "mg.rsqrt t.rsqrt": "t ** -0.5",
    "t.mT": "t.swapaxes(-1, -2)",
    "t.new_zeros": "mg.zeros(shape, dtype=t.dtype)",
    "F.normalize": "x / mg.norm(x, axis=-1, keepdims=True)",
    "mg.from_numpy mg.as_tensor": "mg.tensor(array)",
    "mg.inv mg.inverse t.inverse": "mg.solve(t, mg.eye(n))",
    "t.floor t.diag t.trace t.slogdet": "mg.{}(t)",
    "mg.det": "mg.slogdet(t), which gives the sign and the logarithm",
    "mg.linalg": "mg.solve, mg.slogdet or mg.norm",
    "mg.float32 mg.float64 mg.int64": "np.{}",
    "F.relu F.tanh F.sigmoid F.softplus F.silu F.gelu F.logsigmoid F.leaky_relu F.elu": "mg.{}(x)",
    "F.softmax F.log_softmax": "mg.{}(x, axis)",
    "F.pad": "mg.pad(x, pad_width), with a (before, after) for each axis from the first",
    "F.dropout": "nn.Dropout",
    "F.embedding": "nn.Embedding",
    "F.layer_norm": "nn.LayerNorm",
    "F.conv1d": "nn.Conv1d",
    "nn.CrossEntropyLoss nn.NLLLoss F.nll_loss": "F.cross_entropy(logits, target), classes last",
    "nn.MSELoss": "F.mse_loss(input, target)",
    "nn.L1Loss nn.HuberLoss nn.SmoothL1Loss F.smooth_l1_loss": "F.l1_loss or F.huber_loss",
    "nn.BCEWithLogitsLoss nn.BCELoss F.binary_cross_entropy": (
        "F.binary_cross_entropy_with_logits(logits, target)"
    ),
    "nn.Sigmoid nn.SiLU nn.GELU nn.Softmax nn.LogSoftmax": (
        "mg.sigmoid, mg.silu, mg.gelu, mg.softmax or mg.log_softmax, in your module's forward"
    ),
    "nn.ModuleDict nn.ParameterList nn.ParameterDict": "a plain dict or list, which is trained too",
    "nn.init.zeros_ nn.init.ones_": "nn.init.constant_(tensor, val)",
}
HINTS = {name: advice for names, advice in INSTEAD.items() for name in names.split()}


def refuse(prefix: str, name: str, owner: str) -> NoReturn:
    """Raise Python's usual error for a missing attribute, with the advice if there is any.

    The `__getattr__`s that call this are hidden from type checkers, which would accept any name.
    """
    message = f"{owner} has no attribute {name!r}"
    if advice := HINTS.get(f"{prefix}.{name}"):
        raise AttributeError(f"{message}. In minigrad, use {advice.format(name)}.")
    raise AttributeError(message)
