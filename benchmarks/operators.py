"""Ordinary memory-bound operators beside PyTorch and torch.compile: python -m benchmarks.operators"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import sys
from pathlib import Path

import torch
import tvm

import tvm_memaccess as ma
from tvm_memaccess.runtime import gpu, timer

from .measure import on_torchs_stream, table, target, torch_timed
from .torch_operators import BRAIN, FIRST, FLOAT, FURTHER, HALF, imported
from .workers import measured

PARTS = {"first": FIRST, "further": FURTHER}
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
    return {"operator": name, "copy": copy, "times": torch_timed(launches)}


def _ratio(row, peer):
    return row["times"][peer].micros / row["times"]["ours"].micros


def report(part, rows):
    """Prints a part's table, and returns what misses its targets."""
    headers = {"eager": "PyTorch", "compiled": "`torch.compile`", "ours": "memaccess"}
    builds, shares = list(rows[0]["times"]), [row["copy"] / row["times"]["ours"].micros for row in rows]
    table(
        ["operator", *(f"{headers[build]} µs" for build in builds), "of a copy", "spread"],
        (
            [
                row["operator"],
                *(f"{time.micros:.0f}" for time in row["times"].values()),
                f"{share:.0%}",
                f"{max(time.spread for time in row['times'].values()):.1%}",
            ]
            for row, share in zip(rows, shares, strict=True)
        ),
    )
    means = {peer: statistics.geometric_mean(_ratio(row, peer) for row in rows) for peer in builds[:-1]}
    for peer, mean in means.items():
        print(f"Over {headers[peer]}: {mean:.2f}, and at least {min(_ratio(r, peer) for r in rows):.2f}.")
    print(f"The median share of a copy's speed is {statistics.median(shares):.0%}.\n")
    misses = [row["operator"] for row in rows if _ratio(row, "eager") < LEAST]
    misses += [f"the mean of {part}"] * (means["eager"] < MEAN or means.get("compiled", 2) <= 1)
    return misses + [f"the median of {part}"] * (part == "first" and statistics.median(shares) < OF_A_COPY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", action="append", metavar="TEXT", help="only operators whose name has TEXT")
    parser.add_argument("--no-inductor", action="store_true", help="leave out torch.compile")
    parser.add_argument("--jobs", type=int, help="processes that compile")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if not (names := [name for name in FIRST | FURTHER if any(t in name for t in options.k or [""])]):
        sys.exit(f"No operator's name contains any of {options.k}.")
    target()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    build = functools.partial(_built, with_inductor=not options.no_inductor)
    results, misses = measured(build, _timed, names, options.jobs)
    rows = {row["operator"]: row for row in results}
    for part, operators in PARTS.items():
        if own := [rows[name] for name in operators if name in rows]:
            misses += report(part, own)
    print(gpu.device_name())
    if options.json:
        options.json.write_text(json.dumps(list(rows.values()), indent=1, default=dataclasses.asdict))
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
