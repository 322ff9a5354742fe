"""Draws tile kernels, and compares them with the same Python run in NumPy: python -m tests.fuzz_tiles COUNT

All values are small integers, so every unit and every order of a sum gives exactly the same result.
"""

import random
import re
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  # It gives NumPy bfloat16 and fp8.
import numpy as np

import tvm_memaccess as ma
from tvm_memaccess import tile

from .support import numpy_tiles
from .support.fuzzing import main
from .support.tiles import run

_DTYPES = "float16", "float16", "float16", "bfloat16", "float32", "int8", "float8_e4m3fn"
_LARGE = 1 << 13  # above which a value is clamped


@dataclass(frozen=True)
class Value:
    """A float32 tile of two axes in the variable `name`, none of whose elements exceeds `bound`."""

    name: str
    shape: tuple
    bound: int


class Drawing:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.arch = rng.choice(["sm_90a", "sm_90a", "sm_90a", "sm_89", "sm_80", "sm_75"])
        newest = {"sm_75": 0, "sm_80": 1}.get(self.arch, 2)
        self.dtype = rng.choice(
            [x for x in _DTYPES if {"bfloat16": 1, "float8_e4m3fn": 2}.get(x, 0) <= newest]
        )
        self.has_dots = rng.random() < 0.65
        sides = [32, 64, 64, 128] if self.dtype in ("int8", "float8_e4m3fn") else [16, 32, 64, 64, 64, 128]
        self.sides = [rng.choice(sides if self.has_dots else [2, 4, 8, 32, 64, 256]) for _ in range(2)]
        self.sides[1] = min(self.sides[1], 8192 // self.sides[0])
        self.sizes = rng.choice([72, 128, 150]), rng.choice([64, 96, 136, 101, 102])
        self.is_tidy = self.arch == "sm_90a" and self.has_dots and rng.random() < 0.7  # as wgmma and TMA need
        if self.is_tidy:
            self.sides, self.sizes = [64, rng.choice([64, 64, 128])], (self.sizes[0], rng.choice([96, 144]))
        self.is_symbolic = rng.random() < 0.2
        self.lines, self.values, self.scalars, self.outputs = [], [], ["top"], []
        self.depth = self.count = 0
        self.has_fetches = False
        for _ in range(rng.randint(2, 6)):
            self.step()
        for value in self.values[-3:]:
            self.output(value)
        warps = rng.choice([None, 4] if self.is_tidy else [None, None, None, 1, 2, 4, 8, (2, 2)])
        stages = rng.choice([None, None, None, 1, 2, 3]) if self.has_fetches else None
        header = [
            f"def drawn(x, y, picks, {', '.join(f'out{i}' for i in range(len(self.outputs)))}):",
            f"    for task in tile.walk(3, 1, warps={warps}, stages={stages}):",
            "        number = task.corner[0]",
            "        top = number * 32",
        ]
        self.source = "\n".join(header + self.lines)

    def say(self, line):
        self.lines.append("    " * (2 + self.depth) + line)

    def new(self, text, shape, bound):
        self.count += 1
        value = Value(f"v{self.count}", shape, min(bound, _LARGE))
        self.say(f"{value.name} = {text if bound <= _LARGE else self.clamped(text, _LARGE)}")
        self.values.append(value)
        return value

    @staticmethod
    def clamped(text, bound):
        return f"tile.minimum(tile.maximum({text}, -{bound}), {bound})"

    def shape(self):
        return self.random.choice(self.sides), self.random.choice(self.sides)

    def corner(self):
        return self.random.choice(["0", "16", *([] if self.is_tidy else ["8", "3", "-8"]), *self.scalars * 3])

    def loaded(self, shape):
        """The text of a load in the arrays' own type."""
        rng = self.random
        if rng.random() < 0.35:
            return f"{self._loaded(shape[::-1])}.T"
        return self._loaded(shape)

    def _loaded(self, shape):
        rng = self.random
        array = rng.choice(
            ["x", "x", "x", "y[number % 2]", "y[1]", "x[8:]", "x[:70, 16:]", "y[:, 5]", "x[top:]"]
        )
        top, left = self.corner(), self.corner()
        if rng.random() < 0.15:
            rows = f"tile.load(picks, {top}, ({shape[0]},))[:, None]"
            return f"tile.load({array}, ({rows}, {left} + tile.arange({shape[1]})))"
        other = rng.choice(["", "", "", "", ", other=2"])
        return f"tile.load({array}, ({top}, {left}), {shape}{other})"

    def of_shape(self, shape):
        """An old value or a new one, which may be transposed."""
        found = [x for x in self.values if x.shape == shape]
        found += [Value(f"{x.name}.T", shape, x.bound) for x in self.values if x.shape[::-1] == shape]
        if found and self.random.random() < 0.85:
            return self.random.choice(found)
        return self.new(f'{self.loaded(shape)}.astype("float32")', shape, 3)

    def any_value(self):
        return self.random.choice(self.values[-4:]) if self.values else self.of_shape(self.shape())

    def broadcast_to(self, shape):
        return self.of_shape(tuple(self.random.choice([n, n, 1]) for n in shape))

    def factor(self, shape):
        if self.random.random() < 0.65:
            return self.loaded(shape)
        return f'{self.clamped(self.of_shape(shape).name, 3)}.astype("{self.dtype}")'

    def product(self, shape, total=None):
        depth = self.random.choice(self.sides)
        self.has_fetches |= self.depth > 0
        factors = f"{self.factor((shape[0], depth))}, {self.factor((depth, shape[1]))}"
        if self.dtype == "int8":
            return f'tile.dot({factors}).astype("float32") + {total or 0}', 9 * depth
        return f"tile.dot({factors}{f', {total}' if total else ''})", 9 * depth

    def step(self):
        rng = self.random
        kinds = ["add", "add", "max", "mask", "reduce", "scan", "loop", "loop"] + ["dot"] * 3 * self.has_dots
        kind = rng.choice(kinds)
        if kind == "loop" and self.depth < 2:
            self.loop()
            return
        if kind == "dot":
            text, bound = self.product(shape := self.shape())
            self.new(text, shape, bound)
            return
        a = self.any_value()
        axis = rng.randrange(2)
        if kind == "reduce":
            shape = tuple(1 if i == axis else n for i, n in enumerate(a.shape))
            how = rng.choice(["sum", "max", "min"])
            text = f'tile.reduce({a.name}, "{how}", {axis})[{"None, :" if axis == 0 else ":, None"}]'
            self.new(text, shape, a.bound * a.shape[axis])
        elif kind == "scan":
            self.new(
                f'tile.scan({a.name}, "{rng.choice(["sum", "max"])}", {axis})',
                a.shape,
                a.bound * a.shape[axis],
            )
        elif kind == "mask":
            rows, columns = f"tile.arange({a.shape[0]})[:, None]", f"tile.arange({a.shape[1]})"
            edges = [
                f"({rows} + {self.corner()} {rng.choice(['<', '>='])} {columns} + {self.corner()})",
                f"({columns} < 11)",
            ]
            self.new(f"tile.where({' & '.join(edges[: rng.randint(1, 2)])}, {a.name}, -1)", a.shape, a.bound)
        else:
            b = self.broadcast_to(a.shape)
            text = f"tile.maximum({a.name}, {b.name})" if kind == "max" else f"{a.name} - {b.name}"
            self.new(text, a.shape, a.bound + b.bound)

    def loop(self):
        rng = self.random
        carried = []
        for _ in range(rng.randint(1, 2)):
            shape = rng.choice([self.shape(), self.shape(), (rng.choice(self.sides), 1)])
            start = self.of_shape(shape) if rng.random() < 0.3 else None
            carried.append(self.new(start.name if start else f"tile.zeros({shape})", shape, _LARGE))
        outer = [x for x in self.values if x not in carried or rng.random() < 0.3]
        kept, self.values = (
            self.values,
            [Value(x.name, x.shape, x.bound * 64) if x in carried else x for x in outer],
        )
        self.scalars.append(var := f"k{self.count}")
        end = rng.choice(["96", "64", "top", "x.shape[1]", "tile.load(picks, number)"])
        self.say(f"for {var} in tile.loop(0, {end}, 32):")
        self.depth += 1
        for _ in range(rng.choice([0, 0, 1, 2, 3])):
            self.step()
        for value in carried:
            name = value.name
            if value.shape[1] == 1:
                term = self.of_shape((value.shape[0], rng.choice(self.sides)))
                total = f'tile.reduce({self.clamped(term.name, 9)}, "{(how := rng.choice(["sum", "max"]))}", keepdims=True)'
                self.say(
                    f"{name} = {f'{name} * -1 + {total}' if how == 'sum' else f'tile.maximum({name}, {total})'}"
                )
            elif self.has_dots and rng.random() < 0.8:
                self.say(f"{name} = {self.product(value.shape, rng.choice([name, name, f'-{name}']))[0]}")
            else:
                self.say(f"{name} = {self.clamped(self.of_shape(value.shape).name, 99)} - {name}")
        self.depth -= 1
        self.scalars.pop()
        self.values = [x for x in kept if x not in carried]
        self.values += [Value(x.name, x.shape, _LARGE * 8) for x in carried]

    def output(self, value):
        rng = self.random
        name = f"out{len(self.outputs)}"
        shape = [max(n - rng.choice([0, 0, 1, 8]), 1) for n in value.shape]
        dtype = rng.choice(["float32", "float32", "float16", "int32"])
        text = self.clamped(value.name, 500) if dtype == "float16" else value.name
        if rng.random() < 0.15:
            self.say(f"tile.atomic_add({name}[0], (0, 0), {text})")
        else:
            where = rng.choice(["", "", "", f", where={value.name} > 0"])
            self.say(f"tile.store({name}[number], (0, 0), {text}{where})")
        self.outputs.append(np.ones((3, *shape), dtype))

    def function(self, language):
        exec(self.source, names := {"tile": language})
        return names["drawn"]

    def arrays(self):
        rng = np.random.default_rng(0)
        x, y = (rng.integers(-3, 4, shape).astype(self.dtype) for shape in (self.sizes, (2, *self.sizes)))
        return [x, y, rng.integers(-5, 100, 100).astype("int32"), *(out.copy() for out in self.outputs)]


def judge(seed):
    drawing = Drawing(seed)
    wanted, got = drawing.arrays(), drawing.arrays()
    drawing.function(numpy_tiles)(*wanted)
    described = list(got)
    if drawing.is_symbolic:
        described[:2] = tile.array(("m", "n"), drawing.dtype), tile.array((2, "m", "n"), drawing.dtype)
    func = tile.kernel(drawing.function(tile))(*described)
    try:
        notes = run(func, got, drawing.arch, tf32=seed % 2 == 0)
    except ma.MemaccessError as error:
        if re.search("shared memory|too large", str(error)) and not isinstance(error, ma.SimulationError):
            return {"too large for a block"}
        if "stages=" in str(error):
            return {"stages refused"}
        raise
    for ours, its in zip(got[3:], wanted[3:], strict=True):
        np.testing.assert_array_equal(ours, its)
    return notes


if __name__ == "__main__":
    main(judge, __doc__)
