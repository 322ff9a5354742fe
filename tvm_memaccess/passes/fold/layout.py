"""Which of a schedule's threads each lane of a folded kernel stands for."""

from dataclasses import dataclass

from ...analysis.terms import Term


@dataclass(frozen=True)
class Layout:
    """Folds each team of `size` threads into `lanes`, a power of two.

    A lane holds a *copy* of the registers of each thread that it stands for. It takes `run` neighbours, the
    next lane the next `run`, and so on around. So the low bits of a thread's place in its team and its high
    bits choose a copy, and those between choose a lane.
    """

    size: int
    lanes: int
    run: int

    @property
    def factor(self) -> int:
        return self.size // self.lanes

    def member(self, copy: int, lane: Term) -> Term:
        """The place in its team of the thread that a lane's copy stands for."""
        return lane * self.run + self.first(copy)

    def first(self, copy: int) -> int:
        """The same for lane 0."""
        turn, place = divmod(copy, self.run)
        return turn * self.lanes * self.run + place

    def lane_bit(self, bit: int) -> int:
        """The bit of the lane that a bit of the place has become, or 0 if it chooses a copy."""
        return bit // self.run % self.lanes
