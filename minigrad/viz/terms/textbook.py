"""Cross-entropies are computed from logits, for stability, but are written with probabilities."""

from __future__ import annotations

import itertools

from ...autograd import ops
from .algebra import (
    ONE,
    add,
    apply,
    factors_of,
    is_applied,
    is_negative,
    multiply,
    negative,
    picked,
    position_in,
    product,
    tidy,
    total,
)
from .terms import Add, Apply, Number, Reduce, Softmax, Term


def as_in_textbooks(term: Term) -> Term:
    """Rewrite a cross-entropy with log σ or log softmax. Any other term is returned unchanged."""
    if not isinstance(term, Add):
        return term
    return _with_sigmoid(term) or _with_softmax(term) or term


def _with_sigmoid(term: Add) -> Term | None:
    """Where both occur, softplus(−v) is −log σ(v), and softplus(v) is −log(1 − σ(v))."""
    factors = [factor for part in term.parts for factor in factors_of(part)[1]]
    for factor in (each for each in factors if is_applied(each, ops.softplus)):
        (logit,) = factor.parts
        mirrored = Apply(ops.softplus, parts=(negative(logit),))
        if mirrored in factors and not is_negative(logit):
            y = apply(ops.sigmoid, logit)
            probabilities = {mirrored: y, factor: add(ONE, negative(y))}
            logs = {old: negative(apply(ops.log, p)) for old, p in probabilities.items()}
            return tidy(term, lambda each: logs.get(each, each))  # noqa: B023
    return None


def _with_softmax(term: Add) -> Term | None:
    """v − logsumexp(v) is log softmax(v). The same holds for an element picked by a class id."""
    if len(term.parts) != 2:
        return None
    for first, second in itertools.permutations(term.parts):
        (sign, logits), (opposite, others) = factors_of(first), factors_of(second)
        logit, normaliser = product(1, logits), product(1, others)
        if isinstance(normaliser, Reduce) and normaliser.how == "logsumexp" and sign == -opposite:
            logit = logit.opened() if picked(logit) else logit
            one_hot, element = picked(logit) or (None, logit)
            if at := position_in(normaliser, element):
                y = Softmax(binds=normaliser.binds, parts=normaliser.parts, subscripts=(at,))
                logarithm = multiply(Number(sign), apply(ops.log, y))
                return total(logit.binds, multiply(one_hot, logarithm)) if one_hot else logarithm
    return None
