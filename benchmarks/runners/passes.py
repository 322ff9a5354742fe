"""Scheduled kernels, each built with and without one of our rewrites."""

import dataclasses

import tvm

import tvm_memaccess as ma
from schedules import convolution, split_k_reduce
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal, bound
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.demo.kernels import LEVERS
from tvm_memaccess.ir.nodes import STORAGE_SYNC, calls_in
from tvm_memaccess.passes.codegen.fallbacks import without_hints
from tvm_memaccess.runtime.program import Program

from ..harness.measure import Time, built, plain_target, timed
from ..harness.tables import pair_table, record, speed_up, spread_cell, table, time_cells
from ..workloads import scheduled

DEMO_TARGETS = {"warp exchange": 2.5, "staged loop": 2.0}  # Everything else must only not be slower.

# Each part's workloads, by name.
DEMO = {work.name: work for work in (make() for make in LEVERS.values())}
CONVOLUTIONS = {f"convolution of {'x'.join(map(str, shape))}": shape for shape in scheduled.CONVOLUTIONS}
STAGED_LOOPS = {
    f"{4 * turns} KB from {rows} x {dtype}, {blocks} blocks": (blocks, turns, rows, dtype)
    for blocks, turns, rows, dtype in scheduled.STAGED_LOOPS
}
SPLIT_K_SIZES = {
    f"{slices} slices of {rows} rows": (slices, rows) for slices, rows in scheduled.SPLIT_K_SIZES
}


def _block_barriers(pipeline, func):
    lower = tvm.tirx.get_tir_pipeline(pipeline)[0]
    mod = lower(bound(driver.build(without_hints(func), Goal(plain_target()))[0], plain_target()))
    return len(calls_in([function.body for function in mod.functions.values()], STORAGE_SYNC))


def demo(names, options):
    """The demo's kernels, lowered by stock TVM and by our passes."""
    import cupy

    lines = []
    misses = []
    for name in names:
        work = DEMO[name]
        func = work.func
        inputs = work.inputs(cupy)
        tolerance = getattr(work, "tolerance", None)
        ma.check(func, plain_target(), *inputs, reference=work.reference, tolerance=tolerance)
        barriers = " → ".join(str(_block_barriers(pipeline, func)) for pipeline in ("s_tir", "memaccess"))
        result = ma.benchmark(func, plain_target(), *inputs, l2=options.l2)
        record(options.json, {"name": name, **dataclasses.asdict(result)})
        stock, ours = (Time(side.micros, side.spread) for side in (result.stock, result.ours))
        times = {"stock": stock, "ours": ours}
        cells = f"{result.speedup:.2f}", spread_cell(times), f"{result.ours.gb_per_s:.0f}"
        lines.append([name, *time_cells(times), *cells, barriers])
        if ours.is_slower_than(stock) or result.speedup < DEMO_TARGETS.get(name, 0):
            misses.append(name)
        del inputs
        cupy.get_default_memory_pool().free_all_blocks()
    table(["kernel", "stock TVM µs", "memaccess µs", "speed-up", "spread", "GB/s", "block barriers"], lines)
    print(f"L2 is {result.l2}. A device-to-device copy runs at {result.copy_gb_per_s:.0f} GB/s.\n")
    return misses


def convolutions(names, options):
    """`schedules/convolution.py`, synchronous and pipelined."""
    import cupy

    rows = []
    misses = []
    for name in names:
        shape = CONVOLUTIONS[name]
        inputs = convolution.inputs(shape, cupy)
        result = convolution.reference(*inputs)
        plain = convolution.schedule(shape, pipelined=False).mod
        launches = {
            "before": built(plain, inputs, result, options=ma.Options(pipelines=False)),
            "pipelined": built(convolution.schedule(shape).mod, inputs, result),
        }
        times = timed(launches)
        rows.append({"name": name, "times": times})
        is_slower = times["pipelined"].is_slower_than(times["before"])
        if is_slower or speed_up(times, "before", "pipelined") < scheduled.CONVOLUTIONS[shape]:
            misses.append(name)
    record(options.json, *rows)
    pair_table("kernel", rows, "before", "pipelined")
    return misses


def routes(names, options):
    """A staged loop by each route that its copies can take."""
    import cupy

    every_route = "synchronous", "`cp.async`", "bulk", "registers"
    lines = []
    for name in names:
        blocks, turns, rows, dtype = STAGED_LOOPS[name]
        func, shape = scheduled.staged_sum(blocks, turns, rows, dtype)
        data = cupy.random.random(shape, "float32").astype(dtype)
        wanted = data.sum(2, dtype="float32").reshape(blocks, -1, 256).sum(1)[:, ::-1]
        if dtype == "float32":
            ways = {"synchronous": Choice(stages=1), "`cp.async`": Choice(), "bulk": Choice(via="bulk")}
        else:
            ways = {"synchronous": Choice(stages=1), "registers": Choice()}
        inputs = [data.reshape(blocks, rows, -1)]
        times = timed(
            {way: built(func.with_attr(KEY, c.encode()), inputs, wanted) for way, c in ways.items()}
        )
        record(options.json, {"name": name, "times": times})
        tile = name.partition(",")[0]
        lines.append([tile, blocks, *time_cells(times, every_route), spread_cell(times)])
    table(["tile, and its rows", "blocks", *(f"{route} µs" for route in every_route), "spread"], lines)
    return []


def round_trips(names, options):
    """A split-K reduction, with and without its trip through shared memory."""
    import cupy

    columns = scheduled.COLUMNS
    keep = ma.Options(shuffles=False)
    lines = []
    for name in names:
        slices, rows = SPLIT_K_SIZES[name]
        forms = {
            "shared": (split_k_reduce.schedule(slices, rows, columns, forward=False).mod, keep),
            "forwarded": (split_k_reduce.schedule(slices, rows, columns).mod, None),
            "cp.async": (scheduled.asynchronous_split_k(slices, rows), keep),
            "by default": (scheduled.asynchronous_split_k(slices, rows), None),
        }
        partial = cupy.random.standard_normal((slices, rows, columns), "float32").astype("float16")
        launches = {}
        for form, (mod, settings) in forms.items():
            result = cupy.full((rows, columns), cupy.nan, "float16")
            program = Program(mod, ma.compile(mod, plain_target(), options=settings))
            launches[form] = program.bind([partial, result])
            launches[form]()
            cupy.testing.assert_allclose(result, split_k_reduce.reference(partial), 2e-3, 2e-3)
        times = timed(launches)
        record(options.json, {"name": name, "times": times})
        cells = []
        for pair in ("shared", "forwarded"), ("cp.async", "by default"):
            cells += [*time_cells(times, pair), f"{speed_up(times, *pair):.2f}"]
        lines.append([slices, rows, *cells, spread_cell(times)])
    pairs = "shared µs", "forwarded µs", "ratio", "cp.async µs", "by default µs", "ratio"
    table(["slices", "rows", *pairs, "spread"], lines)
    return []


def choices(names, options):
    """Pairs of builds that differ in one choice of ours."""
    import cupy

    rows = []
    for name in names:
        blocks, before, without, body = scheduled.CHOICES[name]
        data = cupy.random.standard_normal((blocks, scheduled.LENGTH), "float32")
        launches = {}
        results = {}
        for side, (text, settings) in {"without": (before or body, without), "with": (body, None)}.items():
            func = scheduled.row_kernel(blocks, text)
            with tvm.transform.PassContext(config={"tirx.enable_fast_math": True}):  # sin only passes time.
                program = Program(func, ma.compile(func, plain_target(), options=settings))
            results[side] = cupy.full((blocks, scheduled.THREADS), cupy.nan, "float32")
            launches[side] = program.bind([data, scheduled.LENGTH // scheduled.THREADS, results[side]])
            launches[side]()
        assert (results["without"] == results["with"]).all()
        rows.append({"name": name, "times": timed(launches)})
    record(options.json, *rows)
    pair_table("choice", rows, "without", "with")
    return []


PARTS = {
    "demo": (demo, DEMO),
    "convolution": (convolutions, CONVOLUTIONS),
    "routes": (routes, STAGED_LOOPS),
    "round-trips": (round_trips, SPLIT_K_SIZES),
    "choices": (choices, scheduled.CHOICES),
}


def workloads():
    return {part: list(works) for part, (_, works) in PARTS.items()}


def run(chosen, options):
    return [miss for part, names in chosen.items() for miss in PARTS[part][0](names, options)]
