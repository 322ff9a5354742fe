"""Draws unscheduled computations: chains of operators over any layout, dtype and size.

To fuzz a new rule, add a method that draws what it takes to `Chain`, and its name to `STEPS`.
"""

import itertools
import math
import random
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tvm
from tvm import te, tirx, topi

from tvm_memaccess.ir.build import substitute

NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
FLOATS = ("float32",) * 6 + ("float16",) * 4 + ("bfloat16",) * 2 + ("float64",)
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2, "float8": 0.3}
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 31, 32, 33, 37, 48, 64, 65, 72, 100, 128, 153, 256, 257)
LONG = (500, 512, 1000, 1024, 1028, 2048, 4096, 4099, 8192, 16385, 33000, 66000, 70001)
HUGE = (65536, 70001, (1 << 20) + 1, 1 << 22, (1 << 31) + 8)
MOST_WORK = 600_000  # terms in any one stage, unless the computation is too large to run anyway


@dataclass
class Computation:
    """
    Attributes:
        reference: `func` for the CPU, with its sums of floats in the next wider type, and its fp8 in float32.
        shapes: Of each argument, with its dtype.
        inputs: The leading arguments. None if they are too large to make.
        in_place: The position of an input that is also passed as the last output.
    """

    steps: list
    func: tirx.PrimFunc
    reference: tirx.PrimFunc
    shapes: list
    inputs: list | None
    tolerance: float
    in_place: int | None


def random_computation(seed):
    chain, twin = Chain(seed, wide=False), Chain(seed, wide=True)
    func, reference = (te.create_prim_func([*c.inputs, *c.outputs]) for c in (chain, twin))
    reference = without_fp8(reference)
    shapes = [(chain.shape_of(t), str(t.dtype)) for t in (*chain.inputs, *chain.outputs)]
    alike = [i for i in range(len(chain.inputs)) if shapes[i] == shapes[-1]]
    in_place = None
    if chain.may_alias:
        func, reference = (f.without_attr("tirx.noalias") for f in (func, reference))
        # The last stage must not itself read what it overwrites.
        read = chain.outputs[-1].op.input_tensors
        in_place = next((i for i in alike if not any(chain.inputs[i].same_as(t) for t in read)), None)
    inputs = None if chain.is_huge else chain.data()
    return Computation(chain.steps, func, reference, shapes, inputs, chain.tolerance, in_place)


def without_fp8(func):
    """With float32 in its place, since TVM's CPU build reads an fp8 zero as 2**-7."""
    return (
        tvm.script.from_source(re.sub(r"float8_\w+", "float32", text))
        if "float8" in (text := func.script())
        else func
    )


def is_float(dtype):
    return "float" in str(dtype)


class Unsuited(Exception):
    """The step does not apply to the tensor at hand."""


def require(condition):
    if not condition:
        raise Unsuited


class Chain:
    """Inputs are small multiples of a half, so values are exact until a step rounds them.

    After that no step may jump, as a comparison does. Nor is there a NaN where a maximum could meet it,
    since the CPU's depends on the order of its operands and CUDA's does not.
    """

    def __init__(self, seed, wide):
        self.seed, self.wide, self.random = seed, wide, random.Random(seed)
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        # Separate streams, so that a seed that takes none of their choices keeps its computation.
        self.reversals, self.variants = (
            random.Random(f"{name} {seed}") for name in ("reversals", "variants")
        )
        self.is_huge, self.is_symbolic, self.may_alias = map(self.chance, (0.06, 0.3, 0.12))
        self.specials = self.pick([()] * 6 + [(np.inf, -np.inf), (np.nan, np.inf, -np.inf)])
        self.index = "int64" if self.is_huge or self.chance(0.7) else "int32"
        self.sizes, self.inputs, self.fills, self.steps = {}, [], [], []
        self.is_exact, self.tolerance, self.has_new_nans = True, 0, False
        rank = self.pick((0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4))
        dtype = self.pick(FLOATS * 3 + INTEGERS + NARROW[2:] + ("bool",))
        x, earlier = self.input(self.shape(rank), dtype), []
        count = self.pick((1, 1, 2, 2, 3, 3, 4, 5))
        while len(self.steps) < count:
            name, state = self.pick(STEPS), (len(self.inputs), self.is_exact, self.tolerance)
            name = VARIANTS[name] if name in VARIANTS and self.variants.random() < 0.3 else name
            self.earlier = earlier
            try:
                y = getattr(self, name)(x)
                self.require_small(y.shape)
                require(not y.same_as(x))
            except Unsuited:
                del self.inputs[state[0] :], self.fills[state[0] :]
                self.is_exact, self.tolerance = state[1:]
                continue
            self.steps.append(f"{name} {y.dtype}{list(y.shape)}")
            self.has_new_nans |= name not in MOVES
            self.note(y.dtype)
            earlier, x = [*earlier, x], y
        self.outputs = [self.pick(earlier[1:]), x] if len(earlier) > 1 and self.chance(0.12) else [x]

    # Sizes and data

    def size(self, choices=SIZES):
        value = 0 if self.chance(0.02) else self.pick(choices)
        if self.is_symbolic and self.chance(0.5):
            self.sizes[var := te.var(f"n{len(self.sizes)}", self.index)] = value
            return var
        return self.const(value)

    def const(self, value):
        return tirx.const(value, self.index)

    def shape(self, rank):
        while True:
            long = self.random.randrange(rank) if rank and self.chance(0.35) else None
            shape = [self.size(LONG if axis == long else SIZES) for axis in range(rank)]
            if self.is_huge and rank:
                shape[self.random.randrange(rank)] = self.size(HUGE)
            if math.prod(self.value(n) or 1 for n in shape) <= (1 << 34 if self.is_huge else MOST_WORK // 4):
                return shape

    def value(self, extent):
        known = {var: self.const(value) for var, value in self.sizes.items()}
        return int(tvm.sym.Analyzer().simplify(substitute(tirx.convert(extent), known)))

    def shape_of(self, tensor):
        return tuple(map(self.value, tensor.shape))

    def require_small(self, *shapes):
        extents = [self.value(n) for shape in shapes for n in shape]
        require(math.prod(n or 1 for n in extents) <= (1 << 36 if self.is_huge else MOST_WORK))

    def input(self, shape, dtype, fill=None):
        self.require_small(shape)
        self.inputs.append(te.placeholder(shape, dtype, name=f"In{len(self.inputs)}"))
        self.fills.append(fill)
        self.note(dtype)
        return self.inputs[-1]

    def note(self, dtype):
        self.tolerance = max(self.tolerance, TOLERANCES.get(str(dtype).partition("_")[0], 0))

    def data(self):
        rng, arrays = np.random.default_rng(self.seed), []
        for tensor, fill in zip(self.inputs, self.fills, strict=True):
            shape, dtype = self.shape_of(tensor), str(tensor.dtype)
            if fill:
                values = rng.integers(*fill, shape, dtype)
            elif is_float(dtype):
                values = np.asarray(rng.integers(-4, 7, shape) / 2)
                self.at_the_edges(values, dtype)
                if self.specials and values.size and "float8" not in dtype:
                    values.flat[rng.integers(0, values.size, 2)] = rng.choice(self.specials, 2)
            else:
                values = rng.integers(0 if dtype[0] in "ub" else -3, 2 if dtype == "bool" else 5, shape)
            arrays.append(np.asarray(values).astype(dtype))
        return arrays

    def at_the_edges(self, values, dtype):
        """Makes some rows constant, wholly hidden, offset or extreme, as far as the steps keep those exact."""
        draw, names = (
            random.Random(f"edges {self.seed} {values.shape}"),
            {step.split()[0] for step in self.steps},
        )
        if not values.size or not values.ndim or "float8" in dtype or draw.random() < 0.5:
            return
        lined_up = np.moveaxis(values, draw.choice([-1, draw.randrange(values.ndim)]), -1)
        rows = (lined_up[tuple(map(draw.randrange, lined_up.shape[:-1]))] for _ in itertools.count())
        next(rows)[:] = draw.choice([0, 1.5])
        if self.specials:
            next(rows)[:] = -np.inf
        if names <= {*MOVES, *CHOICES}:
            next(rows)[:] = draw.choice([-1, 1]) * float(ml_dtypes.finfo(dtype).max)
        elif names <= {*MOVES, *CHOICES, "sum", "scan", "softmax", "statistics", "normalise"}:
            next(rows)[:] += 1000 if self.tolerance <= TOLERANCES["float32"] else 0

    def compute(self, shape, function, name="T"):
        return te.compute(shape, lambda *at: function(*at), name=f"{name}{len(self.steps)}")

    def axis(self, x):
        require(x.ndim)
        return self.random.randrange(x.ndim)

    def require_order(self, x, jumps=False):
        require(not (is_float(x.dtype) and self.specials and (len(self.specials) > 2 or self.has_new_nans)))
        require(self.is_exact or not jumps)

    def rounds(self, x, always=False):
        """Notes arithmetic on `x`. fp8 and bool are only stored, compared and summed."""
        require(str(x.dtype) != "bool" and "float8" not in str(x.dtype) and (is_float(x.dtype) or not always))
        self.is_exact &= not is_float(x.dtype) or (not always and not self.steps and x.dtype != "bfloat16")

    def total(self, shape, extents, term, dtype):
        """The sum of `term(at, ks)`."""
        self.require_small(shape, extents)
        self.is_exact &= not is_float(dtype)
        ks = [te.reduce_axis((n * 0, n), f"k{i}") for i, n in enumerate(extents)]
        if self.wide and not all(map(self.value, extents)):  # TVM's CPU build would leave it unwritten.
            return self.compute(shape, lambda *at: tirx.const(0, dtype))
        widens = self.wide and str(dtype) in (*NARROW, "float32")
        kind = ("float32" if str(dtype) in NARROW else "float64") if widens else dtype
        y = self.compute(shape, lambda *at: te.sum(term(at, [k.var for k in ks]).astype(kind), ks))
        return topi.cast(y, dtype) if widens else y

    def moved(self, x, axis, extent, index, name="T"):
        """`x` with a new extent along the axis, at each place of which is `x` at `index(place)`."""
        shape = [*x.shape[:axis], extent, *x.shape[axis + 1 :]]
        return self.compute(shape, lambda *at: x[(*at[:axis], index(at[axis]), *at[axis + 1 :])], name)

    def at_times_reversed(self, x, axis):
        """After a step that divides its index, this gives a load such as `A[(47 - i) % 16]`."""
        if self.reversals.random() > 0.4:
            return x
        n = x.shape[axis]
        return self.moved(x, axis, n, lambda i: n - 1 - i, "Reversed")

    # Element-wise steps

    def function(self, x):
        self.rounds(x, always=True)
        one = tirx.const(1, x.dtype)
        functions = [
            lambda v: tirx.exp(-tirx.abs(v)),
            lambda v: tirx.log(tirx.abs(v) + one + one),
            lambda v: tirx.sqrt(tirx.abs(v) + one),
            lambda v: tirx.rsqrt(tirx.abs(v) + one),
            lambda v: v * tirx.sigmoid(v),
            lambda v: v / (tirx.abs(v) + one),
            tirx.tanh,
            tirx.erf,
        ]
        if not self.has_new_nans:  # These would magnify a rounding error.
            functions += [
                tirx.sin,
                tirx.cos,
                lambda v: tirx.pow(v.astype("float32"), 2.0).astype(x.dtype),
                lambda v: tirx.pow(v.astype("float32"), 1.0).astype(x.dtype),
            ]
        function = self.pick(functions)
        return self.compute(x.shape, lambda *at: function(x[at]))

    def cast(self, x):
        dtype = self.pick(FLOATS + INTEGERS + NARROW[2:] + ("bool",))
        # C leaves a float that is out of an integer's range undefined, and only CUDA saturates fp8.
        is_lossy = "float8" in dtype or (is_float(x.dtype) and not is_float(dtype))
        require(not is_lossy or not (self.has_new_nans or self.specials or dtype[0] == "u"))
        require(is_float(x.dtype) or dtype not in NARROW or not self.has_new_nans)
        self.is_exact &= dtype not in NARROW or not self.has_new_nans
        return topi.cast(x, dtype)

    def other(self, x, dtype=None, fill=None):
        """A function of `x`'s indices: an earlier tensor, or a new one that is broadcast or transposed."""
        alike = [t for t in self.earlier if t.dtype == x.dtype and str(t.shape) == str(x.shape)]
        if alike and not dtype and not fill and self.chance(0.5):
            return self.pick(alike)
        axes = [axis for axis in range(x.ndim) if self.chance(0.7)]
        axes = axes[::-1] if self.chance(0.15) else axes
        y = self.input([x.shape[axis] for axis in axes], dtype or x.dtype, fill)
        return lambda *at: y[tuple(at[axis] for axis in axes)]

    def arithmetic(self, x):
        self.rounds(x)
        y, combine = self.other(x), self.pick((tirx.Add, tirx.Add, tirx.Sub, tirx.Mul))
        return self.compute(x.shape, lambda *at: combine(x[at], y(*at)))

    def integer_arithmetic(self, x):
        require(str(x.dtype) in INTEGERS)
        kinds = tirx.FloorDiv, tirx.FloorMod, tirx.BitwiseXor, tirx.BitwiseAnd, tirx.RShift
        y, combine = self.other(x, fill=(1, 6)), self.pick(kinds)
        return self.compute(x.shape, lambda *at: combine(x[at], y(*at)))

    def clamp(self, x):
        self.require_order(x)
        require(x.dtype != "bool")
        y = self.other(x) if self.chance(0.5) else lambda *_: tirx.const(0, x.dtype)
        combine = self.pick((tirx.max, tirx.min))
        return self.compute(x.shape, lambda *at: combine(x[at], y(*at)))

    def comparison(self, x):
        require(self.is_exact and x.dtype != "bool")
        y, compare = self.other(x), self.pick((tirx.LT, tirx.GE, tirx.EQ))
        return self.compute(x.shape, lambda *at: compare(x[at], y(*at)))

    def mask(self, x):
        mask, choose = self.other(x, "bool"), self.pick((tirx.Select, tirx.if_then_else))
        return self.compute(x.shape, lambda *at: choose(mask(*at), x[at], tirx.const(0, x.dtype)))

    # Layouts

    def transpose(self, x):
        require(x.ndim > 1)
        return topi.transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if axis and self.chance(0.6):
            inner = shape[axis]
            require(not isinstance(inner, tirx.IntImm) or inner.value)
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * inner]
            split = lambda i: (i // inner, i % inner)  # noqa: E731
            y = self.compute(shape, lambda *at: x[(*at[: axis - 1], *split(at[axis - 1]), *at[axis:])])
            return self.at_times_reversed(y, axis - 1)
        factor = self.pick((1, 2, 3, 4, 8, 16))
        shape[axis : axis + 1] = [shape[axis] // factor, self.const(factor)]
        require(self.value(shape[axis]) and x.ndim < 5)
        return self.compute(
            shape, lambda *at: x[(*at[:axis], at[axis] * factor + at[axis + 1], *at[axis + 2 :])]
        )

    def slice(self, x):
        axis, start, step = self.axis(x), self.pick((0, 1, 4)), self.pick((1, 1, 2, 3))
        require(self.value(x.shape[axis]) > start)
        return self.moved(x, axis, (x.shape[axis] - start + step - 1) // step, lambda i: start + i * step)

    def permute(self, x):
        n = x.shape[axis := self.axis(x)]
        require(not isinstance(n, tirx.IntImm) or n.value)
        wide = lambda i: i.astype("int64")  # noqa: E731
        orders = [lambda i: n - 1 - i, lambda i: (i + 3) % n]
        orders += [lambda i: wide(i) * wide(i) * 1000003 % wide(n)] * (not self.is_huge)
        return self.moved(x, axis, n, self.pick(orders))

    def repeat(self, x):
        n, times = x.shape[axis := self.axis(x)], self.pick((2, 3, 4))
        require(not isinstance(n, tirx.IntImm) or n.value)
        y = self.moved(x, axis, n * times, self.pick((lambda i: i // times, lambda i: i % n)))
        return self.at_times_reversed(y, axis)

    def broadcast(self, x):
        require(x.ndim < 4)
        axis, n = self.random.randrange(x.ndim + 1), self.const(self.pick(SIZES))
        return self.compute(
            [*x.shape[:axis], n, *x.shape[axis:]], lambda *at: x[(*at[:axis], *at[axis + 1 :])]
        )

    def pad(self, x):
        require(x.ndim)
        return self.padded(x, [self.pick((0, 1, 2)) for _ in x.shape])

    def padded(self, x, margins):
        def element(*at):
            inside = [tirx.all(i >= m, i < n + m) for i, m, n in zip(at, margins, x.shape, strict=True) if m]
            value = x[tuple(i - m for i, m in zip(at, margins, strict=True))]
            return tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, x.dtype)) if inside else value

        return self.compute([n + 2 * m for n, m in zip(x.shape, margins, strict=True)], element)

    def concatenate(self, x):
        axis = self.axis(x)
        return topi.concatenate(
            [x, self.input([*x.shape[:axis], self.size(), *x.shape[axis + 1 :]], x.dtype)], axis
        )

    def gather(self, x):
        n, dtype = x.shape[axis := self.axis(x)], self.pick(("int32", "int64", "int64", "uint8", "uint32"))
        require(self.value(n))
        most, hashed = np.iinfo(dtype).max, dtype != "uint8" and not self.is_huge and self.chance(0.5)
        ids = self.input([self.size()], dtype, (0, most if hashed else min(self.value(n), most)))
        return self.moved(x, axis, ids.shape[0], lambda i: ids[i] % n.astype(dtype) if hashed else ids[i])

    # Reductions

    def some_axes(self, x):
        axes = sorted({self.axis(x) for _ in range(self.pick((1, 1, 1, 2, 3)))})
        return [x.ndim - 1] if self.chance(0.3) else axes

    def summed(self, x, axes, keep, term=lambda v: v, dtype=None):
        kept = [axis for axis in range(x.ndim) if keep or axis not in axes]
        shape = [self.const(1) if axis in axes else x.shape[axis] for axis in kept]

        def element(at, ks):
            point = dict(zip(kept, at, strict=True)) | dict(zip(axes, ks, strict=True))
            return term(x[tuple(point[axis] for axis in range(x.ndim))])

        return self.total(shape, [x.shape[axis] for axis in axes], element, dtype or x.dtype)

    def sum(self, x):
        axes, dtype = self.some_axes(x), "float32" if x.dtype in NARROW and self.chance(0.4) else x.dtype
        terms = math.prod(self.value(x.shape[axis]) for axis in axes)
        require(
            x.dtype != "bool"
            and terms <= {"float16": 4096, "float8": 64}.get(str(dtype).partition("_")[0], terms)
        )
        require("float8" not in str(dtype) or not self.has_new_nans)
        return self.summed(x, axes, self.chance(0.3), dtype=dtype)

    def extremum(self, x):
        self.require_order(x)
        reduce = self.pick((topi.any, topi.all) if x.dtype == "bool" else (topi.max, topi.min))
        axes = self.some_axes(x)
        require(all(self.value(x.shape[axis]) for axis in axes))
        return reduce(x, axes, self.chance(0.3))

    def argmax(self, x):
        self.require_order(x, jumps=True)
        return self.argmax_of_any(x)

    def argmax_of_any(self, x):
        """Its update is a choice, so a NaN means the same to the CPU and to CUDA."""
        require(self.is_exact)
        axis = self.axis(x)
        require(x.dtype != "bool" and 0 < self.value(x.shape[axis]) < 1 << 31)
        return self.pick((topi.argmax, topi.argmin))(x, axis, self.chance(0.3))

    def scan(self, x):
        self.rounds(x)
        n, compare = x.shape[axis := self.axis(x)], self.pick((tirx.LE, tirx.LE, tirx.LT))
        terms = math.prod(self.shape_of(x)) * self.value(n)
        require(
            self.value(n) <= (4096 if x.dtype == "float16" else 1 << 20) and (self.is_huge or terms < 3e8)
        )

        def term(at, ks):
            value = x[(*at[:axis], ks[0], *at[axis + 1 :])]
            return tirx.if_then_else(compare(ks[0], at[axis]), value, tirx.const(0, x.dtype))

        was_huge, self.is_huge = self.is_huge, True
        try:
            return self.total(x.shape, [n], term, x.dtype)
        finally:
            self.is_huge = was_huge

    def pool(self, x):
        """A maximum over windows of 1 to 3 dimensions, with dilation, and with the channels first or last."""
        self.require_order(x)
        require(x.ndim > 2 and x.dtype != "bool" and "float8" not in str(x.dtype))
        rank, places = x.ndim - 2, "DHW"[5 - x.ndim :]
        side, stride, dilation = self.pick((2, 3, 3, 7)), self.pick((1, 2, 2, 3)), self.pick((1, 1, 2))
        layout, margin = self.pick((f"NC{places}", f"N{places}C")), self.pick((0, side // 2))
        lengths = [self.value(x.shape[layout.index(place)]) for place in places]
        require(min(lengths) + 2 * margin > (side - 1) * dilation and min(lengths))
        self.require_small(x.shape, [self.const(max(side // stride, 1))] * rank)
        settings = [side] * rank, [stride] * rank, [dilation] * rank, [margin] * 2 * rank
        return getattr(topi.nn, f"pool{rank}d")(x, *settings, "max", False, layout)

    def resize(self, x):
        """To the nearest element, whose index is computed from floats."""
        n, scale = x.shape[axis := self.axis(x)], self.pick((2, 4))
        require(self.value(n) < 1 << 20)
        nearest = lambda i: tirx.floor(i.astype("float32") * (1 / scale)).astype(self.index)  # noqa: E731
        return self.moved(x, axis, n * scale, nearest)

    def statistics(self, x):
        """Several reductions of one input, in one expression."""
        self.require_order(x)
        self.rounds(x, always=True)
        axes, wide = self.some_axes(x), topi.cast(x, "float64" if x.dtype == "float64" else "float32")
        require(all(self.value(x.shape[axis]) for axis in axes))
        return self.summed(wide, axes, False, tirx.abs) + topi.max(wide, axes) - topi.min(wide, axes)

    def softmax(self, x):
        self.require_order(x)
        self.rounds(x, always=True)
        axes = self.some_axes(x)
        require(
            not self.specials
            and not self.has_new_nans
            and math.prod(self.value(x.shape[a]) for a in axes) < 1 << (12 if x.dtype == "float16" else 40)
        )
        e = topi.exp(x - topi.max(x, axes, keepdims=True))
        return e / self.summed(e, axes, True)

    def normalise(self, x):
        self.rounds(x, always=True)
        axes, wide = self.some_axes(x), topi.cast(x, "float64" if x.dtype == "float64" else "float32")
        return topi.cast(wide * topi.rsqrt(self.summed(wide, axes, True, lambda v: v * v) + 1), x.dtype)

    def matmul(self, x):
        self.rounds(x)
        require(x.ndim)
        depth = x.ndim - (2 if x.ndim > 1 and self.chance(0.2) else 1)
        rows = [axis for axis in range(x.ndim) if axis != depth]
        batch = rows[: self.pick((0, 0, 1, 2))] if x.ndim > 2 else []
        n, k, turned = self.size(), x.shape[depth], self.pick((1, -1))
        require(x.dtype != "float16" or self.value(k) <= 1024)
        w = self.input([*(x.shape[axis] for axis in batch), *(k, n)[::turned]], x.dtype)
        dtype = {"float16": "float32", "bfloat16": "float32", "int8": "int32"}.get(str(x.dtype), x.dtype)
        dtype = self.pick((dtype, x.dtype))

        def term(at, ks):
            left = x[(*at[:depth], ks[0], *at[depth:-1])]
            return left.astype(dtype) * w[(*at[: len(batch)], *(ks[0], at[-1])[::turned])].astype(dtype)

        return self.product([*(x.shape[axis] for axis in rows), n], [k], term, dtype)

    def product(self, shape, extents, term, dtype):
        """Tiles make a product cheaper to simulate than other sums, for each term."""
        self.require_small(shape)
        require(self.is_huge or math.prod(self.value(n) or 1 for n in (*shape, *extents)) <= 8 * MOST_WORK)
        was_huge, self.is_huge = self.is_huge, True
        try:
            return self.total(shape, extents, term, dtype)
        finally:
            self.is_huge = was_huge

    def packed_matmul(self, x):
        """With weights of a few bits, as MLC stores them."""
        self.rounds(x, always=True)
        require(x.ndim and self.value(x.shape[-1]) <= 1024)
        bits, n, k, turned = self.pick((3, 4, 4, 8)), self.size(), x.shape[-1], self.pick((1, -1))
        each = 32 // bits
        words = self.input((n, (k + each - 1) // each)[::turned], "uint32", (0, 1 << 32))
        scales = self.input((n, (k + 4 * each - 1) // (4 * each))[::turned], x.dtype)

        def weight(j, i):
            number = words[(j, i // each)[::turned]] >> (i % each * bits).astype("uint32") & tirx.const(
                7, "uint32"
            )
            return (number.astype(x.dtype) - tirx.const(3, x.dtype)) * scales[(j, i // (4 * each))[::turned]]

        w = self.compute((n, k), weight)
        return self.product(
            [*x.shape[:-1], n], [k], lambda at, ks: x[(*at[:-1], ks[0])] * w[at[-1], ks[0]], x.dtype
        )

    def window(self, x):
        """A convolution, a depthwise one or a pooling, with its channels first or last."""
        self.rounds(x)
        require(x.ndim > 2)
        channel, kind = self.pick((1, x.ndim - 1)), self.pick(("dense", "dense", "depthwise", "sum"))
        spatial = [axis for axis in range(1, x.ndim) if axis != channel]
        side, stride, margin = self.pick((1, 2, 3, 3)), self.pick((1, 1, 2)), self.pick((0, 1))
        require(all(self.value(x.shape[axis]) + 2 * margin >= side for axis in spatial))
        image = self.padded(x, [margin * (axis in spatial) for axis in range(x.ndim)])
        shape = [(n - side) // stride + 1 if axis in spatial else n for axis, n in enumerate(image.shape)]
        extents = [self.const(side)] * len(spatial)
        if kind == "dense":
            extents.insert(0 if channel == 1 else len(extents), x.shape[channel])
            shape[channel] = self.size()
        w = None if kind == "sum" else self.input([shape[channel], *extents], x.dtype)

        def term(at, ks):
            steps = dict(zip(sorted([*spatial, *[channel] * (kind == "dense")]), ks, strict=True))
            point = [i * stride + steps[a] if a in spatial else steps.get(a, i) for a, i in enumerate(at)]
            return image[tuple(point)] if w is None else image[tuple(point)] * w[(at[channel], *ks)]

        return self.product(shape, extents, term, x.dtype)


MOVES = (
    "transpose",
    "reshape",
    "slice",
    "permute",
    "repeat",
    "broadcast",
    "pad",
    "concatenate",
    "gather",
    "mask",
    "resize",
)
CHOICES = "clamp", "comparison", "extremum", "argmax", "argmax_of_any", "pool"
VARIANTS = {"sum": "scan", "window": "pool", "repeat": "resize", "extremum": "argmax_of_any"}
STEPS = (
    *MOVES[:-1],
    *("transpose", "function", "function", "cast", "cast", "arithmetic", "arithmetic", "arithmetic"),
    *("integer_arithmetic", "clamp", "comparison", "sum", "sum", "sum", "extremum", "extremum", "argmax"),
    *("statistics", "softmax", "softmax", "normalise", "matmul", "matmul", "matmul", "packed_matmul"),
    *("window", "window", "window"),
)
