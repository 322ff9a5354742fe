"""Ordinary memory-bound operators beside PyTorch and torch.compile."""

import functools
import os
import statistics

import torch
import tvm

import tvm_memaccess as ma
from tvm_memaccess.runtime import timer

from ..harness.measure import on_torchs_stream, target, torch_timed
from ..harness.tables import least_speed_up, mean_speed_up, record, speed_up, spread_cell, table, time_cells
from ..harness.workers import measured
from ..workloads.torch_operators import BRAIN, FIRST, FLOAT, FURTHER, HALF, imported

TOLERANCES = {FLOAT: 1e-4, HALF: 2e-3, BRAIN: 2e-2}  # on the norm of the error, over that of the result
LEAST, MEAN, OF_A_COPY = 0.95, 2.0, 0.85  # targets: for each, for the geometric mean, and for the median


def _error(operator, inputs, results):
    wanted = operator(*(x.float() if x.is_floating_point() else x for x in inputs))
    pairs = zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True)
    return max(float(((a - b).float().norm() / b.float().norm()).nan_to_num(torch.inf)) for a, b in pairs)


def _built(name, with_inductor):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    operator = (FIRST | FURTHER)[name]
    executable, peers = ma.compile(imported(operator), target()), {"eager": operator}
    if with_inductor:  # It compiles on the first call.
        peers["compiled"] = torch.compile(operator.function, dynamic=False)
        peers["compiled"](*operator.inputs("cuda"))
        torch.cuda.empty_cache()
    return operator, tvm.relax.VirtualMachine(executable, tvm.cuda())["main"], peers


def _timed(name, build):
    operator, main, peers = build
    torch.cuda.empty_cache()
    inputs = operator.inputs("cuda")
    tensors = list(map(tvm.runtime.from_dlpack, inputs))
    returned = main(*tensors)
    returned = [returned] if isinstance(returned, tvm.runtime.Tensor) else returned
    results = list(map(torch.from_dlpack, returned))
    if (error := _error(operator, inputs, results)) > TOLERANCES[operator.dtype]:
        raise ma.MemaccessError(f"its error is {error:.0e}")
    launches = {key: functools.partial(peer, *inputs) for key, peer in peers.items()}
    launches["ours"] = on_torchs_stream(functools.partial(main, *tensors))
    copy = sum(x.nbytes for x in (*inputs, *results)) / timer.copy_speed() / 1e3
    return {"name": name, "copy": copy, "times": torch_timed(launches)}


def report(part, rows):
    """Prints a part's table, and returns what misses its targets."""
    headers = {"eager": "PyTorch", "compiled": "`torch.compile`", "ours": "memaccess"}
    builds = list(rows[0]["times"])
    shares = [row["copy"] / row["times"]["ours"].micros for row in rows]
    table(
        ["operator", *(f"{headers[build]} µs" for build in builds), "of a copy", "spread"],
        (
            [row["name"], *time_cells(row["times"], digits=0), f"{share:.0%}", spread_cell(row["times"])]
            for row, share in zip(rows, shares, strict=True)
        ),
    )
    means = {peer: mean_speed_up(rows, peer, "ours") for peer in builds[:-1]}
    for peer, mean in means.items():
        print(f"Over {headers[peer]}: {mean:.2f}, and at least {least_speed_up(rows, peer, 'ours'):.2f}.")
    print(f"The median share of a copy's speed is {statistics.median(shares):.0%}.\n")
    misses = [row["name"] for row in rows if speed_up(row["times"], "eager", "ours") < LEAST]
    if means["eager"] < MEAN or ("compiled" in means and means["compiled"] <= 1):
        misses.append(f"the mean of {part}")
    if part == "first" and statistics.median(shares) < OF_A_COPY:
        misses.append(f"the median of {part}")
    return misses


def workloads():
    return {"first": list(FIRST), "further": list(FURTHER)}


def run(chosen, options):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    build = functools.partial(_built, with_inductor=not options.no_inductor)
    rows, misses = measured(
        build, _timed, [name for names in chosen.values() for name in names], options.jobs
    )
    record(options.json, *rows)
    for part, names in chosen.items():
        if own := [row for row in rows if row["name"] in names]:
            misses += report(part, own)
    return misses
