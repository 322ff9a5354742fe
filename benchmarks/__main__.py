"""The demo's kernels, lowered by stock TVM and by our passes: python -m benchmarks"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import tvm

import tvm_memaccess as ma
from tvm_memaccess.build import driver
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.demo import kernels
from tvm_memaccess.ir.nodes import STORAGE_SYNC, calls_in
from tvm_memaccess.passes.codegen.fallbacks import without_hints
from tvm_memaccess.runtime import gpu

TARGETS = {"warp exchange": 2.5, "staged loop": 2.0}  # Everything else must only not be slower.


def verdict(name, result):
    """Slower means by more than 3% and by more than the spread."""
    margin = max(0.03, result.ours.spread, result.stock.spread)
    if result.ours.micros > result.stock.micros * (1 + margin):
        return "SLOWER"
    return f"BELOW {TARGETS[name]}" if result.speedup < TARGETS.get(name, 0) else ""


def lowered_by(pipeline, func, target):
    run = tvm.tirx.get_tir_pipeline(pipeline)[0]
    return [f.body for f in run(driver.tir_of(without_hints(func), target, None)).functions.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only kernels whose name contains TEXT")
    parser.add_argument("--l2", choices=["warm", "cold"], default="warm")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if reason := gpu.why_no_gpu():
        sys.exit(f"The benchmarks need a GPU, and {reason}.")
    import cupy

    target, rows = cuda_target(gpu.architecture()), []
    print("| kernel | stock TVM µs | memaccess µs | speed-up | spread | GB/s | block barriers |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for work in (make() for make in kernels.LEVERS.values()):
        if options.k not in work.name:
            continue
        func, inputs = work.func, work.inputs(cupy)
        ma.check(
            func,
            target,
            *inputs,
            reference=work.reference,
            tolerance=getattr(work, "tolerance", None),
        )
        lowered = [lowered_by(pipeline, func, target) for pipeline in ("s_tir", "memaccess")]
        before, after = (len(calls_in(functions, STORAGE_SYNC)) for functions in lowered)
        result = ma.benchmark(func, target, *inputs, l2=options.l2)
        rows.append({"kernel": work.name, "miss": verdict(work.name, result), **dataclasses.asdict(result)})
        stock, ours = result.stock, result.ours
        print(
            f"| {work.name} | {stock.micros:.1f} | {ours.micros:.1f} | {result.speedup:.2f} "
            f"| {max(stock.spread, ours.spread):.1%} | {ours.gb_per_s:.0f} "
            f"| {before} → {after} | {rows[-1]['miss']}",
            flush=True,
        )
        del inputs
        cupy.get_default_memory_pool().free_all_blocks()
    if not rows:
        sys.exit(f"No kernel's name contains {options.k!r}.")
    print(
        f"\n{result.device}, {result.l2} L2. A device-to-device copy runs at {result.copy_gb_per_s:.0f} GB/s."
    )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))
    sys.exit(any(row["miss"] for row in rows))


if __name__ == "__main__":
    main()
