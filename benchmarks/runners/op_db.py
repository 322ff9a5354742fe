"""PyTorch's own operator tests (OpInfo) through the back end.

For each operator it compiles some of PyTorch's samples in float32, and some in one other type. It compares
them with eager PyTorch as they are, and again with NaN, infinities and the type's extremes in their data.
The seed picks the samples, that type, and where those values go.
"""

import collections
import functools
import json
import os
import random
import tempfile

from tests.support import op_db

from ..harness.isolation import run_all
from ..harness.tables import record

WHOLE = 0.85
APART = "fft.", "linalg.", "sparse.", "complex", "polar", "stft", "cfloat", "cdouble", "chalf"


def measure(share, shares, seed, device, log, names):
    """Each outcome goes to the file `log` at once, so that it survives a crash of this process."""
    os.environ["TVM_MEMACCESS_CACHE"] = "off"
    operators = [op for op in op_db.operators() if op_db.name_of(op) in names]
    for op in random.Random(seed).sample(operators, len(operators))[share::shares]:
        for outcome in op_db.outcomes(op, seed, device):
            record(log, [seed, *outcome])
    return {}


def workloads():
    return {"op-db": [op_db.name_of(op) for op in op_db.operators()]}


def run(chosen, options):
    device = "cpu" if options.simulate else "cuda"
    shares = options.processes
    with tempfile.NamedTemporaryFile("r") as log:
        jobs = [(share, shares, seed, device, log.name) for seed in options.seeds for share in range(shares)]
        results = run_all(functools.partial(measure, names=chosen["op-db"]), jobs, options)
        lost = [row["failed"] for _, row in results if row]
        rows = [(seed, op_db.Outcome(*rest)) for seed, *rest in map(json.loads, log)]
    record(options.json, *({"seed": seed, **row._asdict()} for seed, row in rows))
    faults = [f"seed {seed}: {' '.join(row)}" for seed, row in rows if row.verdict in ("wrong", "crashes")]
    ran = {row.name for _, row in rows if row.verdict != "skipped" and not row.name.startswith(APART)}
    whole = ran - {row.name for _, row in rows if row.verdict == "falls back"}
    print(dict(collections.Counter(row.verdict for _, row in rows)))
    print(f"{len(whole)} of {len(ran)} operators outside fft, linalg, sparse and complex compile whole.")
    misses = faults + lost
    if len(whole) < WHOLE * len(ran):
        misses.append(f"fewer than {WHOLE:.0%} of the operators compile whole")
    return misses
