"""PyTorch's own operator tests (OpInfo) through the back end: python -m benchmarks.op_db

For each operator it compiles some of PyTorch's samples in float32, and some in one other type. It compares
them with eager PyTorch as they are, and again with NaN, infinities and the type's extremes in their data.
The seed picks the samples, that type, and where those values go.
"""

import collections
import json
import os
import random
import tempfile

from tests.support import headers, op_db

from .isolation import arguments, run_all

WHOLE = 0.85
APART = "fft.", "linalg.", "sparse.", "complex", "polar", "stft", "cfloat", "cdouble", "chalf"


def measure(part, parts, seed, device, texts, log):
    os.environ |= {headers.VARIABLE: headers.precompiling(), "TVM_MEMACCESS_CACHE": "off"}
    operators = [op for op in op_db.operators() if any(text in op_db.name_of(op) for text in texts)]
    for op in random.Random(seed).sample(operators, len(operators))[part::parts]:
        for outcome in op_db.outcomes(op, seed, device):
            with open(log, "a") as file:
                print(json.dumps([seed, *outcome]), file=file)
    return {}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--simulate", action="store_true", help="on the CPU, in the simulator")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--parts", type=int, default=16, help="processes for each seed")
    parser.add_argument("--log", default=tempfile.mktemp(), help="gets a line of JSON for each comparison")
    options = parser.parse_args()
    settings = "cpu" if options.simulate else "cuda", options.k or [""], options.log
    jobs = [(part, options.parts, seed, *settings) for seed in options.seeds for part in range(options.parts)]
    lost = [row["failed"] for _, row in run_all("benchmarks.op_db.measure", jobs, options) if row]
    with open(options.log) as file:
        rows = [(seed, op_db.Outcome(*rest)) for seed, *rest in map(json.loads, file)]
    faults = [(seed, row) for seed, row in rows if row.verdict in ("wrong", "crashes")]
    for seed, row in faults:
        print(f"seed {seed}:", *row)
    ran = {row.name for _, row in rows if row.verdict != "skipped" and not row.name.startswith(APART)}
    whole = ran - {row.name for _, row in rows if row.verdict == "falls back"}
    print(dict(collections.Counter(row.verdict for _, row in rows)), *lost, sep="\n")
    print(f"{len(whole)} of {len(ran)} operators outside fft, linalg, sparse and complex compile whole.")
    raise SystemExit(bool(faults or lost or len(whole) < WHOLE * len(ran)))


if __name__ == "__main__":
    main()
