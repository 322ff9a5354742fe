"""Rolls statements that repeat, with whole numbers that grow evenly, into loops that the compiler unrolls."""

import copy
from collections import Counter
from dataclasses import dataclass

from .code import NUMBER, VARIABLE, Line, Variables, variable, variables_in, walk

_LONGEST_PERIOD = 48  # statements
_LEAST_SAVED = 2  # lines


@dataclass(frozen=True)
class _Shape:
    """A statement apart from its numbers and from which variables it names."""

    outline: int
    numbers: list[int]
    variables: list[int]
    declared: list[int]
    size: int


def _shape_of(statement: Line) -> _Shape:
    lines = list(walk([statement]))
    outline = tuple(
        (
            VARIABLE.sub("", NUMBER.sub(r"\1\3", line.text)),
            line.pragma,
            len(line.body or ()),
            len(line.orelse),
        )
        for line in lines
    )
    numbers = [int(found[2]) for line in lines for found in NUMBER.finditer(line.text)]
    declared = [line.declares for line in lines if line.declares is not None]
    return _Shape(hash(outline), numbers, variables_in([statement]), declared, len(lines))


class Roller:
    def __init__(self, lines: list[Line], variables: Variables) -> None:
        self.variables = variables
        self.uses = Counter(variables_in(lines))
        self.counters: dict[int, int] = {}  # For each depth of nesting, so that rolled loops can be alike.

    def roll(self, lines: list[Line]) -> None:
        for line in lines:
            self.roll(line.body or [])
            self.roll(line.orelse)
        shapes = list(map(_shape_of, lines))
        period = 1
        while period <= min(_LONGEST_PERIOD, len(lines) // 2):
            period = 1 if self._roll_all(lines, shapes, period) and period > 1 else period + 1

    def _roll_all(self, lines: list[Line], shapes: list[_Shape], period: int) -> bool:
        length = len(lines)
        start = 0
        while start + 2 * period <= len(lines):
            count, steps = self._repeats(shapes, start, period)
            if (count - 1) * sum(shape.size for shape in shapes[start : start + period]) >= _LEAST_SAVED:
                stop = start + count * period
                self.uses.subtract(variables_in(lines[start + period : stop]))
                lines[start:stop] = [self._loop(lines[start : start + period], count, steps)]
                shapes[start:stop] = [_shape_of(lines[start])]
            start += 1
        return len(lines) < length

    def _repeats(self, shapes: list[_Shape], start: int, period: int) -> tuple[int, list[int]]:
        """How often the group that starts there repeats, and by how much each of its numbers then grows."""
        first = shapes[start : start + period]
        count = 1
        steps: list[int] = []
        while len(group := shapes[start + count * period :][:period]) == period and self._alike(first, group):
            pairs = (
                pair
                for a, b in zip(first, group, strict=True)
                for pair in zip(a.numbers, b.numbers, strict=True)
            )
            gaps = [b - a if max(abs(a), abs(b)) < 1 << 30 or a == b else None for a, b in pairs]
            if None in gaps or (count > 1 and gaps != [step * count for step in steps]):
                break
            steps = steps or [gap or 0 for gap in gaps]
            count += 1
        return count, steps

    def _alike(self, first: list[_Shape], other: list[_Shape]) -> bool:
        if any(a.outline != b.outline for a, b in zip(first, other, strict=True)):
            return False
        names = self._names(first)
        return names is not None and names == self._names(other)

    def _names(self, group: list[_Shape]) -> list[int] | None:
        """Its variables, with its own by their order. None if one of those is used after it."""
        used = [number for shape in group for number in shape.variables]
        own = {number: -1 - i for i, number in enumerate(n for shape in group for n in shape.declared)}
        counts = Counter(used)
        if any(counts[number] < self.uses[number] for number in own):
            return None
        return [own.get(number, number) for number in used]

    def _loop(self, group: list[Line], count: int, steps: list[int]) -> Line:
        body = copy.deepcopy(group)
        inner = {line.declares for line in walk(body)}
        depth = 1 + max((depth for depth, counter in self.counters.items() if counter in inner), default=-1)
        if depth not in self.counters:
            self.counters[depth] = self.variables.new("ijklmn"[min(depth, 5)])
        counter = self.counters[depth]
        growth = iter(steps)
        for line in walk(body):
            line.text = NUMBER.sub(
                lambda m: f"{m[0][:-1]} {counter}*{n}⟩" if (n := next(growth)) else m[0], line.text
            )
        name = variable(counter)
        return Line(f"for (int {name} = 0; {name} < {count}; ++{name})", counter, pragma="unroll", body=body)
