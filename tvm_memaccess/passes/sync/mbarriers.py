"""The mbarriers of a ring's stages. No other code makes one."""

from dataclasses import dataclass

from tvm import ir, tirx

from ...ir import ops
from ...ir.build import new_buffer, serial


def mbarrier_buffer(name: str, count: int, scope: str, alignment: int = 128) -> ir.Var:
    """A buffer for that many mbarriers. It is padded, so that a tile after it stays aligned."""
    return new_buffer(name, count + -count % (alignment // 8), "uint64", scope)


@dataclass(frozen=True)
class Mbarriers:
    """An mbarrier for each stage, from element `first` of the buffer on."""

    buffer: ir.Var
    stages: int
    first: int = 0

    def at(self, stage: ir.Expr) -> ir.Expr:
        """The stage's mbarrier, as `access_ptr`: TVM overlooks a shared buffer's use in `address_of`."""
        return self.buffer.access_ptr("rw", offset=stage + self.first, extent=1)

    def init(self, arrivals: int) -> tirx.Stmt:
        return self._each("init", arrivals)

    def inval(self) -> tirx.Stmt:
        return self._each("inval", 0)

    def wait(self, stage: ir.Expr, parity: ir.Expr) -> tirx.Stmt:
        return ops.statement(ops.MBARRIER, self.at(stage), "wait", parity.astype("int32"))

    def arrive(self, stage: ir.Expr, how: str = "arrive", operand: ir.Expr | int = 0) -> tirx.Stmt:
        return ops.statement(ops.MBARRIER, self.at(stage), how, operand)

    def _each(self, step: str, operand: int) -> tirx.Stmt:
        stage = ir.Var("stage", "int32")
        return serial(stage, self.stages, ops.statement(ops.MBARRIER, self.at(stage), step, operand))
