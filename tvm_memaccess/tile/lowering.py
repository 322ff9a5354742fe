"""Turns an author's tile program into kernels for a target."""

from dataclasses import replace

from tvm import ir, tirx

from ..compute.computation import unsuited
from ..core.arch import MAX_ACCESS_BYTES, WARP_SIZE, Arch, Feature
from ..core.choices import Choice
from ..core.decisions import BY_A_RULE, Refusal
from ..core.options import Options
from ..ir.build import first_of, renewed, substitute, with_statements
from ..ir.nodes import global_loads_in
from .planning.hopper import infer_roles
from .planning.inlining import inline_single_uses, with_scalars_inlined
from .planning.places import FlatArrays, Placer, with_loads_in_stores
from .planning.plan import Plan, plan_walk
from .planning.proof import prove
from .planning.tasks import number_tasks
from .program import Dot, Walk, every, mistake, of_kind
from .stored import walks_of
from .writers.roles import RolesWriter
from .writers.staged import StagedWriter


def lowered(
    func: tirx.PrimFunc, arch: Arch, options: Options, choice: Choice
) -> tuple[tirx.PrimFunc, list[str]]:
    """An author's function with its kernels, and the lines for the report."""
    lowering = _Lowering(func, arch, options, choice)
    kernels = [lowering.kernels(number) for number in range(len(with_scalars_inlined(walks_of(func))))]
    views = (tirx.DeclBuffer(view, data=array.data) for array, view in lowering.arrays.views.items())
    return with_statements(func, [*views, *kernels]), lowering.notes


class _Lowering:
    def __init__(self, func: tirx.PrimFunc, arch: Arch, options: Options, choice: Choice) -> None:
        self.func, self.arch, self.options, self.choice = func, arch, options, choice
        self.arrays = FlatArrays(func.params)
        self.notes = [
            f"{BY_A_RULE} written from tiles, whose accesses to global memory are proved free of races"
        ]

    def kernels(self, number: int) -> tirx.Stmt:
        """Where rows have symbolic lengths, those that are whole vectors get a kernel of their own."""
        multiples: dict[ir.Var, int] = {}
        for array in self.arrays.views:
            if array.shape and isinstance(size := array.shape[-1], ir.Var):
                multiples[size] = max(multiples.get(size, 1), MAX_ACCESS_BYTES // array.dtype.itemsize)
        arms = [(True, self._kernel(number, {}))]
        if multiples:
            whole = tirx.all(*((size % n).equal(0) for size, n in multiples.items()))
            arms.insert(
                0, (whole, self._kernel(number, {size: size // n * n for size, n in multiples.items()}))
            )
        return first_of([(test, renewed(kernel)) for test, kernel in arms])

    def _prepared(self, number: int, sizes: dict[ir.Var, ir.Expr]) -> Walk:
        walk = with_scalars_inlined(walks_of(self.func))[number]
        prove(walk)
        for op in every(walk.body):
            for tile in (op.result, *(x.source for x in global_loads_in(op.args))):
                if tile is not None and self.arch.emulates(tile.dtype):
                    raise mistake(
                        op.line, f"{self.arch.name} has no {tile.dtype}. Use another type, or a newer target"
                    )
            op.args = list(substitute(op.args, sizes))
        settings = replace(
            walk.settings, by_tf32=self.options.tf32, stages=walk.settings.stages or self.choice.stages
        )
        walk.settings = settings
        Placer(walk, self.arrays, sizes).place_all()
        inline_single_uses(walk)
        return walk

    def _kernel(self, number: int, sizes: dict[ir.Var, ir.Expr]) -> tirx.Stmt:
        walk = self._prepared(number, sizes)
        dots = of_kind(walk.body, Dot)
        if (
            any(dot.args[0].ty.dtype == "float32" for dot in dots)
            and self.options.tf32
            and self.arch.has(Feature.MMA)
        ):
            self.notes.append("tf32 its float32 factors are rounded to TF32, for tensor cores")
        if walk.settings.roles or (dots and walk.settings.roles is None):
            try:
                return self._with_roles(walk)
            except Refusal as refusal:
                if walk.settings.roles and self.arch.has(Feature.WGMMA):
                    raise mistake(
                        walk.line, f"roles=True cannot be honoured: {refusal}. Change that, or drop it"
                    ) from None
                if self.arch.has(Feature.WGMMA):
                    self.notes.append(f"no-wgmma the walk at {walk.line} multiplies without wgmma: {refusal}")
                elif walk.settings.roles or self.arch.name == "sm_90":
                    self.notes.append(f"needs-sm_90a the walk at {walk.line} has no roles: {refusal}")
            walk = self._prepared(number, sizes)
        plan = self._plan(walk, False)
        number_tasks(walk, self.arrays)
        return StagedWriter(plan).kernel()

    def _plan(self, walk: Walk, by_wgmma: bool) -> Plan:
        plan = plan_walk(walk, self.arch, by_wgmma)
        factor = self.choice.threads if walk.settings.warps is None else None
        if not (factor or plan.product_loop):
            return plan
        if factor:
            warps = min(max(int(plan.threads * factor) // WARP_SIZE, 1), WARP_SIZE)
            walk.settings = replace(walk.settings, warps=warps)
        if plan.product_loop:
            with_loads_in_stores(walk)
        return plan_walk(walk, self.arch, by_wgmma)

    def _with_roles(self, walk: Walk) -> tirx.Stmt:
        if not self.arch.has(Feature.WGMMA):
            raise unsuited("only the target sm_90a has wgmma")
        if not (self.options.barriers and self.options.pipelines):
            raise unsuited("the options turn off barriers or pipelines")
        if not of_kind(walk.body, Dot):
            raise unsuited("it has no tile.dot")
        plan = self._plan(walk, True)
        roles, along = infer_roles(plan, self.arrays.index == "int64")
        number_tasks(walk, self.arrays, roles.cluster, along)
        return RolesWriter(plan, roles).kernel()
