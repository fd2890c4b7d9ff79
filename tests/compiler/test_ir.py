"""What the passes rely on: shape rules that tell the truth, and programs that never change."""

import gc
import random
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.autograd import ops
from minigrad.autograd.ops import PRIMITIVES
from minigrad.autograd.ops.indexing import ALL, ARRAY, ROWS, Flag, picking
from minigrad.compiler import derive, native, numpy_backend, simplify
from minigrad.compiler.native.lowering import lowered
from minigrad.tracing.ir import Type, Var, evaluate, operation, result_type
from minigrad.tracing.sizes import TYPICAL, Size
from tests.compiler.comparing import assert_identical, program_of
from tests.nn.models import make

FLOAT = np.dtype("float64")


class Draw(random.Random):
    """Random operands and settings for a primitive. Now and then, shapes do not fit."""

    def shape(self, least=0):
        return tuple(self.choice([1, 2, 2, 3, 3, 4, 0]) for _ in range(self.randint(least, 3)))

    def slip(self, shape):
        return tuple(size + (self.random() < 0.1) for size in shape)

    def part_of(self, shape):
        return self.slip([self.choice([1, x, x]) for x in shape[self.randint(0, len(shape)) :]])

    def key(self, shape):
        """An index, and the shapes of its arrays."""
        parts = [ALL, ALL, ALL, 0, -1, 2, slice(1, None), slice(None, None, -2), None, ...]
        parts += [ARRAY, Flag.TRUE]
        key = tuple(self.choice(parts) for _ in range(self.randint(0, len(shape) + 1)))
        key = ROWS if self.random() < 0.2 else key
        return key, [self.choice([(2,), (3, 1), (3, 2)]) for _ in range(key.count(ARRAY))]

    def case(self, name):
        """The shapes of the operands that hold values, those of the indices, and the settings."""
        primitive, x, some = PRIMITIVES[name], self.shape(), self.shape(1)
        axis, keepdims = self.randrange(len(some)), self.random() < 0.5
        if primitive.elementwise:
            count = getattr(primitive.forward, "nin", len(primitive.rules) or 1)
            params = {"dtype": np.dtype(self.choice("f?i"))} if name == "astype" else {}
            return [self.part_of(x) for _ in range(count)], [], params
        match name:
            case "sum" | "max" | "min":
                axes = tuple(self.sample(range(len(x)), self.randint(0, len(x))))
                return [x], [], {"axis": axes, "keepdims": keepdims}
            case "argmax":
                return [some], [], {"axis": axis, "keepdims": keepdims}
            case "cumsum" | "cumprod" | "argsort":
                return [some], [], {"axis": axis}
            case (
                "solve" | "inverse" | "slogdet"
            ):  # The functions that apply these check the shapes.
                return [(*x, 3, 3), (*x, 3, 2)][: 1 + (name == "solve")], [], {}
            case "matmul":
                a, b = (*self.part_of(x), 2, 3), (*self.part_of(x), *self.slip([3, 4]))
                return [a[-1:] if len(b) == 2 and keepdims else a, b], [], {}
            case "affine":
                return [some, (4, *self.slip(some[-1:])), (4,)][: 2 + keepdims], [], {}
            case "reshape":
                cut = self.randint(0, len(x))
                rest = self.choice([(-1,), (2, -1), (1, *x[cut:]), x[cut:][::-1]])
                return [x], [], {"shape": self.slip(x[:cut]) + rest}
            case "transpose":
                return [x], [], {"axes": tuple(self.sample(range(len(x)), len(x)))}
            case "broadcast_to":
                return [self.part_of(x)], [], {"shape": x}
            case "concatenate" | "stack":
                return [self.slip(some) for _ in range(self.randint(1, 3))], [], {"axis": axis}
            case "index":
                key, arrays = self.key(x)
                return [x], arrays, {"key": key}
            case "scatter":  # only rules make it, and only from an index that has worked
                key, arrays = self.key(x)
                try:
                    picked = ops.INDEX.forward(np.ones(x), *map(zeros, arrays), key=key)
                except IndexError:
                    return self.case(name)
                return [picked.shape], arrays, {"keys": (key,), "shape": x}
        raise NotImplementedError(f"Add a case for {name}.")


def zeros(shape):
    return np.zeros(shape, int)


def cases(name, dtypes):
    draw, rng = Draw(name), np.random.default_rng(0)
    dtypes = dtypes[:2] if name in ("solve", "inverse") else dtypes  # They only ever get floats.
    for _ in range(150):
        shapes, indices, params = draw.case(name)
        values = [np.asarray(rng.uniform(0, 4, shape), draw.choice(dtypes)) for shape in shapes]
        yield values + list(map(zeros, indices)), params


def attempt(function, *args, **params):
    try:
        return function(*args, **params)
    except (ValueError, IndexError, TypeError):
        return None


@pytest.mark.parametrize("name", PRIMITIVES)
@np.errstate(all="ignore")
def test_a_result_has_the_type_that_numpy_gives_it(name):
    primitive, worked = PRIMITIVES[name], 0
    for arrays, params in cases(name, ["float32", "float64", "int32", "uint8", "bool"]):
        result = attempt(primitive.forward, *arrays, **params)
        if result is not None:
            types = [Type(x.shape, x.dtype) for x in arrays]
            assert result_type(primitive, types, params) == (result.shape, result.dtype), params
            worked += 1
    assert worked > 20


@pytest.mark.parametrize("name", PRIMITIVES)
@np.errstate(all="ignore")
def test_nothing_is_mixed_along_a_kept_axis(name, rng):
    """Other values in one slice of an operand change that slice of the result and no other."""
    primitive, changes = PRIMITIVES[name], 0
    dtype = "int32" if name.startswith(("bitwise", "invert")) else "float64"
    for arrays, params in cases(name, [dtype]):
        if (before := attempt(primitive.forward, *arrays, **params)) is None:
            continue
        kept = primitive.shape_rule(*(x.shape for x in arrays), **params).kept_axes
        for number, (x, axes) in enumerate(zip(arrays, kept, strict=True)):
            for axis, place in axes.items():
                assert x.shape[axis] in (1, before.shape[place])
                if x.shape[axis] > 1 and x.dtype == dtype:
                    other = x.copy()
                    np.moveaxis(other, axis, 0)[1] = rng.uniform(-4, 4, other.take(1, axis).shape)
                    operands = [*arrays[:number], other, *arrays[number + 1 :]]
                    after = primitive.forward(*operands, **params)
                    assert_identical(np.delete(after, 1, place), np.delete(before, 1, place))
                    changes += 1
    assert changes or name == "scatter"  # which declares no such axis


def test_the_compiler_knows_where_numpy_puts_the_axes_of_an_index():
    draw, worked = Draw(0), 0
    for _ in range(3000):
        shape = tuple(draw.sample([4, 5, 6, 7], draw.randint(0, 4)))
        key, arrays = draw.key(shape)
        picked = attempt(ops.INDEX.forward, np.ones(shape), *map(zeros, arrays), key=key)
        if picked is not None:
            assert picking(shape, key, arrays).shape == picked.shape, (shape, key)
            worked += 1
    assert worked > 1000


def test_a_shape_may_hold_a_size_that_is_known_only_at_run_time(rng):
    n = Size("n")
    x, w = Var(Type((n, 6), FLOAT)), Var(Type((6, 4), FLOAT))
    made = [operation(ops.MATMUL, x, w)]
    for primitive, others, params in [
        (ops.add, made[:1], {}),
        (ops.CONCATENATE, [x], {"axis": 1}),
        (ops.INDEX, [], {"key": (ALL, slice(2, None))}),
        (ops.RESHAPE, [], {"shape": (n, 2, 4)}),
        (ops.SUM, [], {"axis": (1,), "keepdims": False}),
        (ops.BROADCAST_TO, [], {"shape": (3, n, 4)}),
        (ops.TRANSPOSE, [], {"axes": (1, 2, 0)}),
    ]:
        made.append(operation(primitive, made[-1], *others, **params))
    assert (made[-1].shape, made[-1].size) == ((n, 4, 3), 12 * TYPICAL)
    for rows in (1, 5):
        a, b = rng.standard_normal((rows, 6)), rng.standard_normal((6, 4))
        values = {x: a, w: b}
        evaluate(made, values, {n: rows})
        expected = np.hstack([2 * a @ b, a])[:, 2:].reshape(rows, 2, 4).sum(1)
        np.testing.assert_allclose(values[made[-1]], np.stack([expected] * 3, -1))


def contents(loop):
    """All that a loop holds, without help from anything that it has cached."""
    found, pending = {}, [*loop.inputs, *loop.outputs]
    for var in pending:
        if var not in found:
            found[var] = var.type, var.primitive, var.inputs, repr(var.params), var.name
            pending += var.inputs
    return loop.inputs, loop.outputs, loop.operations, dict(loop.levels), found


def gradient_of(step):
    saved, everything = step.sequences + step.state + step.operations, frozenset([0, 1])
    return derive.backward(step, step.fixed + step.sequences, saved, frozenset([0]), everything)


def test_a_pass_leaves_the_loop_that_it_is_given_as_it_was():
    step = program_of(make("lstm").compile("numpy")(mg.ones(3, 2, 3))[0]).step
    before = contents(step)
    backward = gradient_of(step)
    assert contents(step) == before
    passes = [simplify.lower, simplify.drop_needless, simplify.merge_repeats]
    for loop in (step, backward):
        for each in [*passes, lowered, numpy_backend.build, native.build]:
            before, result = contents(loop), each(loop)
            assert contents(loop) == before, each
            loop = result if each in passes else loop


def test_a_cached_program_holds_none_of_the_users_data_or_code():
    def work():
        def step(x, h):
            return h, (h * w + x) * np.full(11, 0.5)

        w, xs = mg.ones(11, requires_grad=True), mg.ones(3, 11)
        ys, _ = mg.scan(step, xs, mg.ones(11), backend="numpy")
        ys.sum().backward()
        mg.history(ys)
        things = [step, w, *(x.node.value for x in (w, xs, ys))]
        return program_of(ys), list(map(weakref.ref, things))

    program, things = work()
    gc.collect()
    assert [each() for each in things] == [None] * len(things)
    assert work()[0] is program
