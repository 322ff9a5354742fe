"""Rewrites a staged loop as a pipeline of bulk copies, which the block's first thread starts.

proxy_fence(); barrier()
for k in range(stages - 1):
    fetch(k)                # after making the mbarriers, one for each stage
for k in range(n):
    barrier()               # everyone is done with tile k - 1
    proxy_fence()           # since the copy overwrites what they read
    fetch(k + stages - 1)
    wait(k)                 # for the phase of its mbarrier
    compute(k)
barrier()                   # then the mbarriers are invalidated, since their bytes may be used again
"""

from tvm import ir, tirx

from ...analysis.kernel import Kernel
from ...analysis.values import to_expr
from ...ir import ops
from ...ir.build import element_of, loop_like, sequence, serial, when
from ..sync.mbarriers import Mbarriers, mbarrier_buffer
from .copy_plan import source_of
from .loop_plan import StagingPlan
from .multistage import Pipeline
from .route_plan import Rows, inner_loops


class BulkPipeline(Pipeline):
    def __init__(self, kernel: Kernel, plan: StagingPlan, stages: int, rows: list[Rows]) -> None:
        super().__init__(kernel, plan, stages)
        self.rows = list(zip(plan.every_copy, rows, strict=True))
        self.full = Mbarriers(mbarrier_buffer(f"{self.loop.loop_var.name}_arrived", stages, "shared"), stages)

    def pipeline(self, compute: tirx.For) -> list[tirx.Stmt]:
        k = self.loop.loop_var
        first = ir.Var(f"{k.name}_first", k.ty)
        number = k - self.loop.min
        barrier = ops.statement(ops.BARRIER, "block", "fixed")
        fetch = sequence([ops.statement(ops.PROXY_FENCE, True), self._fetch(k + (self.stages - 1))])
        wait = self.full.wait(number % self.stages, number // self.stages % 2)
        body = [barrier, self._in_one_thread(fetch), wait, self.in_stage(compute.body, k)]
        return [
            tirx.AllocBuffer(self.full.buffer),
            self._in_one_thread(self.full.init(arrivals=1)),
            ops.statement(ops.PROXY_FENCE, False),
            barrier,
            self._in_one_thread(serial(first, self.stages - 1, self._fetch(self.loop.min + first))),
            loop_like(compute, body=sequence(body)),
            barrier,
            self._in_one_thread(self.full.inval()),
        ]

    def _in_one_thread(self, stmt: tirx.Stmt) -> tirx.Stmt:
        thread = to_expr(self.kernel.launch.thread)
        return when(tirx.EQ(thread, thread * 0), stmt)

    def _fetch(self, k: ir.Expr) -> tirx.Stmt:
        stage = (k - self.loop.min) % self.stages
        stmts = []
        total = 0
        for copy, rows in self.rows:
            values = {self.loop.loop_var: k}
            for loop in inner_loops(self.plan, copy):
                values[loop.stmt.loop_var] = self.fetcher.inlined(loop.stmt.min, values)
            load, policy = source_of(copy.value)  # type: ignore[misc]
            to, at = (self.fetcher.inlined(element_of(i, 0), values) for i in (copy.index, load.indices[0]))
            row = ir.Var("row", "int32")
            size = rows.length * copy.store.elements.width
            # TVM overlooks a shared buffer's use in `address_of`, but not in `access_ptr`.
            target = copy.store.buffer.access_ptr("rw", offset=to + row * rows.to_stride, extent=rows.length)
            source = tirx.address_of(load.source[at + row.astype(at.ty.dtype) * rows.from_stride])
            start = ops.statement(ops.BULK_COPY, target, source, size, self.full.at(stage), policy)
            stmts.append(self.in_stage(serial(row, rows.count, start), k))
            total += rows.count * size
        return when(self.exists(k), sequence([self.full.arrive(stage, "expect", total), *stmts]))
