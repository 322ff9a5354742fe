"""The families of instructions that multiply tiles. Each is a `MatrixUnit`."""

from collections.abc import Sequence
from typing import Any, Protocol

from tvm import ir, tirx

from ...ir.layout import Layout
from ..parts.across import Element
from ..parts.tiles import BlockThreads, Fragment


class MatrixUnit(Protocol):
    """One product `total += a @ b.T`. Both operands have lines that run along K.

    Attributes:
        total: Where the sum lives.
        held: The layout in which `a` can come straight from registers, if there is one.
    """

    total: Layout
    held: Layout | None

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> Any:
        """The form in shared memory from which an operand is read with no bank conflict."""

    def hold(self, value: Element, dtype: str) -> tuple[Fragment, tirx.Stmt]:
        """Registers for `a`, and the statement that fills them from a tile in the layout `held`."""

    def start(self, total: Fragment, a: Any, b: Any, threads: BlockThreads, adds: bool = True) -> tirx.Stmt:
        """Starts the product. Unless it `adds`, the total starts from zero."""

    def wait(self, pending: int, *registers: ir.Var) -> tirx.Stmt:
        """Waits for all but the latest `pending` products. The registers may then be accessed."""
