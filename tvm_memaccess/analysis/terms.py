"""Integer expressions in a normal form that can be compared, bounded and evaluated with NumPy.

A `Term` is a constant plus integer multiples of atoms. An atom is a `Symbol`, or a non-linear
operation on terms. Conditions are terms whose value is 0 or 1. TVM's analyzer proves facts one
query at a time and fails on XOR; this form exists so that all threads can be tried at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

INF = math.inf


@dataclass(eq=False)
class Symbol:
    """An integer about which only these facts are known.

    Attributes:
        uniform: All threads of a block see the same value at the same point of the program.
        loops: Counters of the loops from one iteration of which to the next the value may change.
        expr: TensorIR that gives the value wherever the symbol is in scope, if there is any.
        exhaustive: It really takes every value in its range: a thread, a lane or a loop's counter.
    """

    name: str
    lo: float = -INF
    hi: float = INF
    uniform: bool = False
    loops: set[Symbol] = field(default_factory=set, repr=False)
    expr: Any = field(default=None, repr=False)
    exhaustive: bool = False
    size = 1

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return (self,)

    @property
    def count(self) -> int:
        """How many values a bounded symbol that starts at 0 has."""
        return int(self.hi) + 1


class Apply:
    """A non-linear operation, named in `OPERATIONS`."""

    __slots__ = ("_hash", "args", "hi", "lo", "name", "size", "symbols")

    def __init__(self, name: str, *args: Term) -> None:
        self.name, self.args = name, args
        self.lo, self.hi = _bounds(name, args)
        self.symbols: tuple[Symbol, ...] = symbols_of(args)
        self.size: int = 1 + sum(arg.size for arg in args)
        self._hash = hash((name, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and (self.name, self.args) == (other.name, other.args)

    def __repr__(self) -> str:
        return f"{self.name}{self.args}"


Atom = Symbol | Apply


class Term:
    """A constant plus multiples of atoms. It keeps `parts` without copying, and hashes itself on demand."""

    __slots__ = ("_hash", "_symbols", "const", "hi", "lo", "parts", "size")

    def __init__(self, const: int = 0, parts: dict[Atom, int] | None = None) -> None:
        if parts and 0 in parts.values():
            parts = {atom: c for atom, c in parts.items() if c}
        self.const, self.parts = const, parts or {}
        lo: float = const
        hi: float = const
        size = 0
        for atom, c in self.parts.items():
            if c > 0:
                lo, hi = lo + c * atom.lo, hi + c * atom.hi
            else:
                lo, hi = lo + c * atom.hi, hi + c * atom.lo
            size += atom.size
        self.lo, self.hi, self.size = lo, hi, size
        self._symbols: tuple[Symbol, ...] | None = None
        self._hash: int | None = None

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        if self._symbols is None:
            self._symbols = symbols_of(self.parts)
        return self._symbols

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.const, frozenset(self.parts.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.const == other.const and self.parts == other.parts

    def __repr__(self) -> str:
        named = ((c, a.name if isinstance(a, Symbol) else a) for a, c in self.parts.items())
        return " + ".join([*(f"{c}*{name}" for c, name in named), str(self.const)])

    def __add__(self, other: Term | int) -> Term:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        if not self.parts or not other.parts:
            return other + self.const if other.parts else self + other.const
        parts = dict(self.parts)
        for atom, c in other.parts.items():
            parts[atom] = parts.get(atom, 0) + c
        return Term(self.const + other.const, parts)

    def _shifted(self, number: int) -> Term:
        """The term plus a constant. It skips `__init__`, since unrolled code makes many of these."""
        moved = Term.__new__(Term)
        moved.const, moved.lo, moved.hi = self.const + number, self.lo + number, self.hi + number
        moved.parts, moved.size, moved._symbols, moved._hash = self.parts, self.size, self._symbols, None
        return moved

    def __sub__(self, other: Term | int) -> Term:
        return self + other * -1

    def __mul__(self, factor: int) -> Term:
        if factor == 1:
            return self
        return Term(self.const * factor, {atom: c * factor for atom, c in self.parts.items()})

    @property
    def atom(self) -> Atom | None:
        """The atom that this term is, if it is nothing more."""
        alone = self.const == 0 and list(self.parts.values()) == [1]
        return next(iter(self.parts)) if alone else None

    @property
    def uniform(self) -> bool:
        return all(symbol.uniform for symbol in self.symbols)

    @property
    def divisor(self) -> int:
        """A number that divides every value; 0 if the term is zero."""
        return math.gcd(self.const, *self.parts.values())

    def where(self, keep: Callable[[Atom], bool]) -> Term:
        """The sum of the parts whose atom is to be kept, without the constant."""
        return Term(0, {atom: c for atom, c in self.parts.items() if keep(atom)})

    def exact_div(self, divisor: int) -> Term:
        return Term(self.const // divisor, {atom: c // divisor for atom, c in self.parts.items()})


def term(atom: Atom) -> Term:
    return Term(int(atom.lo)) if atom.lo == atom.hi else Term(0, {atom: 1})


def flat_index(digits: Iterable[Symbol]) -> Term:
    """The number that has these digits, the most significant first."""
    return functools.reduce(lambda number, digit: number * digit.count + term(digit), digits, Term())


def symbols_of(items: Iterable[Atom | Term]) -> tuple[Symbol, ...]:
    return tuple({symbol: None for item in items for symbol in item.symbols})


def _nonzero(divisor: Any) -> Any:
    return np.where(divisor == 0, 1, divisor)  # Only lanes that a guard has switched off divide by zero.


OPERATIONS: dict[str, Callable[..., Any]] = {
    "mul": np.multiply,
    "div": lambda a, b: a // _nonzero(b),
    "mod": lambda a, b: a % _nonzero(b),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "pow2": lambda a: np.int64(1) << np.clip(a, 0, 62),
    "bit": lambda word, index: word >> index & 1,
    "nonneg": lambda a: np.greater_equal(a, 0).astype(np.int64),
    "zero": lambda a: np.equal(a, 0).astype(np.int64),
    "select": np.where,
}


def _bounds(name: str, args: tuple[Term, ...]) -> tuple[float, float]:
    a, b = args[0], args[-1]
    match name:
        case "mul":
            corners = [x * y if x and y else 0 for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "div" if b.lo > 0:
            corners = [x if math.isinf(x) else x // y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "mod" if b.lo > 0:
            return 0, min(b.hi - 1, a.hi if a.lo >= 0 else INF)
        case "min":
            return min(a.lo, b.lo), min(a.hi, b.hi)
        case "max":
            return max(a.lo, b.lo), max(a.hi, b.hi)
        case "and" if a.lo >= 0 or b.lo >= 0:
            return 0, min(arg.hi for arg in args if arg.lo >= 0)
        case "or" | "xor" if a.lo >= 0 and b.lo >= 0:
            return 0, _power_above(max(a.hi, b.hi)) - 1
        case "pow2":
            return 1 << int(min(max(a.lo, 0), 62)), 1 << int(max(a.hi, 0)) if a.hi < 62 else INF
        case "nonneg":
            return int(a.lo >= 0), int(a.hi >= 0)
        case "zero":
            return int(a.lo == a.hi == 0), int(a.lo <= 0 <= a.hi)
        case "bit":
            return 0, 1
        case "select":
            return min(args[1].lo, b.lo), max(args[1].hi, b.hi)
    return -INF, INF


def _power_above(value: float) -> float:
    return INF if math.isinf(value) else 1 << int(value).bit_length()


def _split(value: Term, step: int) -> tuple[Term, Term]:
    """(high, low) with value == high + low, high a multiple of `step`, and low's minimum in [0, step)."""
    low = value.where(lambda atom: value.parts[atom] % step != 0) + value.const
    low -= (low.const if math.isinf(low.lo) else int(low.lo)) // step * step
    return value - low, low


@functools.lru_cache(4096)
def _divmod(value: Term, divisor: int) -> tuple[Term, Term]:
    high, low = _split(value, divisor)
    quotient = high.exact_div(divisor)
    if low.lo >= 0 and low.hi < divisor:
        return quotient, low
    # Digits that cannot carry leave the division: (4*t + v) % 16 is 4 * (t % 4) + v for v < 4.
    for step in sorted({math.gcd(c, divisor) for c in low.parts.values()} - {1}, reverse=True):
        upper, digit = _split(low, step)
        if digit.lo >= 0 and digit.hi < step:
            inner_quotient, inner_rest = _divmod(upper.exact_div(step), divisor // step)
            return quotient + inner_quotient, inner_rest * step + digit
    return quotient + term(Apply("div", low, Term(divisor))), term(Apply("mod", low, Term(divisor)))


def _product(a: Term, b: Term) -> Term:
    if not (a.parts and b.parts):
        return a * b.const if a.parts else b * a.const
    result = a * b.const + (b - b.const) * a.const
    for left, x in a.parts.items():
        for right, y in b.parts.items():
            factors = sorted((term(left), term(right)), key=repr)
            result += term(Apply("mul", *factors)) * (x * y)
    return result


def apply(name: str, *args: Term) -> Term:
    """The operation on `args`, in normal form."""
    if name != "mul" and not any(arg.parts for arg in args):
        return Term(int(OPERATIONS[name](*(np.int64(arg.const) for arg in args))))
    a, b = args[0], args[-1]
    if name in ("and", "or", "xor") and b.hi > a.hi:
        a, b = b, a
    match name:
        case "mul":
            return _product(a, b)
        case "div" | "mod" if not b.parts and b.const > 0:
            return _divmod(a, b.const)[name == "mod"]
        case "and" if not b.parts and b.const >= 0 and b.const & (b.const + 1) == 0:
            return _divmod(a, b.const + 1)[1]
        case "and" | "xor" | "or" if (step := max(a.divisor & -a.divisor, b.divisor & -b.divisor)) > 1:
            # Bits that are zero on one side stay out of it, as the low ones of a swizzle do.
            (high_a, low_a), (high_b, low_b) = _divmod(a, step), _divmod(b, step)
            return apply(name, high_a, high_b) * step + (Term() if name == "and" else low_a + low_b)
        case "xor" | "or" if b.lo >= 0 and b.hi < INF:
            step = int(_power_above(b.hi))
            upper, rest = _divmod(a, step)
            return upper * step + (term(Apply(name, rest, b)) if rest.parts else _bitwise(name, rest, b))
        case "min" | "max" if (gap := a - b).hi <= 0 or gap.lo >= 0:
            return a if (gap.hi <= 0) == (name == "min") else b
        case "select" if not a.parts or args[1] == b:
            return args[1] if a.const else b
    return term(Apply(name, *args))


def _bitwise(name: str, constant: Term, other: Term) -> Term:
    if not other.parts:
        return apply(name, constant, other)
    return other if constant.const == 0 else term(Apply(name, other, constant))


def recombined(value: Term) -> Term:
    """The value with `a // n * n + a % n` as `a`. The normal form misses that for a symbolic n."""
    for atom, c in value.parts.items():
        if isinstance(atom, Apply) and atom.name == "mod" and atom.args[1].parts:
            a, n = atom.args
            other = value + (a - apply("mul", apply("div", a, n), n) - term(atom)) * c
            if other.size < value.size:
                return recombined(other)
    return value


def negate(condition: Term) -> Term:
    atom = condition.atom
    if isinstance(atom, Apply) and atom.name == "nonneg":
        return apply("nonneg", atom.args[0] * -1 - 1)
    if isinstance(atom, Apply) and atom.name in ("min", "max"):
        return apply("max" if atom.name == "min" else "min", *map(negate, atom.args))
    return Term(1) - condition


def conjuncts(condition: Term) -> tuple[Term, ...]:
    atom = condition.atom
    if isinstance(atom, Apply) and atom.name == "min":
        return tuple(part for arg in atom.args for part in conjuncts(arg))
    return () if condition.lo >= 1 else (condition,)


def slack(condition: Term) -> Term | None:
    """x, if the condition is x >= 0."""
    atom = condition.atom
    return atom.args[0] if isinstance(atom, Apply) and atom.name == "nonneg" else None


def substitute(value: Term, mapping: Mapping[Any, Term]) -> Term:
    """Replace atoms, at any depth."""
    if {symbol for atom in mapping if atom for symbol in atom.symbols}.isdisjoint(value.symbols):
        return value
    result = Term(value.const)
    for atom, c in value.parts.items():
        if atom in mapping:
            result += mapping[atom] * c
        elif isinstance(atom, Apply):
            args = tuple(substitute(arg, mapping) for arg in atom.args)
            result += (term(atom) if args == atom.args else apply(atom.name, *args)) * c
        else:
            result += Term(0, {atom: c})
    return result


def evaluate(value: Term, values: Mapping[Symbol, Any]) -> Any:
    result = np.int64(value.const)
    for atom, c in value.parts.items():
        if isinstance(atom, Symbol):
            result = result + c * values[atom]
        else:
            result = result + c * OPERATIONS[atom.name](*(evaluate(arg, values) for arg in atom.args))
    return result


def drift(value: Term, symbol: Symbol) -> tuple[int, int] | None:
    """(period, gain) such that adding `period` to the symbol always adds `gain` to the value."""
    period, gain = 1, 0
    for atom, c in value.parts.items():
        if symbol in atom.symbols:
            part = (1, 1) if isinstance(atom, Symbol) else _drift_of(atom, symbol)
            if part is None:
                return None
            both = math.lcm(period, part[0])
            period, gain = both, gain * (both // period) + c * part[1] * (both // part[0])
    return period, gain


def _drift_of(atom: Apply, symbol: Symbol) -> tuple[int, int] | None:
    drifts = [found for arg in atom.args if (found := drift(arg, symbol))]
    if len(drifts) < len(atom.args):
        return None
    if not any(gain for _, gain in drifts):
        return math.lcm(*(period for period, _ in drifts)), 0
    other = atom.args[-1]
    if atom.name not in ("div", "mod", "and") or other.parts or other.const <= 0:
        return None
    period, gain = drifts[0]
    step = int(_power_above(other.const)) if atom.name == "and" else other.const
    rounds = step // math.gcd(gain, step)
    return period * rounds, gain * rounds // step if atom.name == "div" else 0
