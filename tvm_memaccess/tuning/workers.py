"""The functions that MetaSchedule's builder and runners call in their worker processes."""

import functools
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..build import driver
from ..core.options import Options
from ..runtime import gpu, timer
from ..runtime.check import compare

_ROUNDS = 5


def build(options: Options | None, mod: tvm.IRModule, target: Any, params: Any = None) -> Any:
    mod = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(mod)
    return driver.compile(mod, target, options=options).mod


@dataclass(frozen=True)
class Bench:
    """Runs candidates on the arguments in `folder`. The first one's results become the reference.

    A local runner calls the methods without a session, and an RPC runner with one in front.
    """

    folder: Path
    names: tuple[str, ...]
    tolerance: float | None

    @property
    def results(self) -> Path:
        return self.folder / "results"

    def allocate(self, *given: Any) -> list[list[Any]]:
        device = given[-3]
        args = pickle.loads((self.folder / "arguments").read_bytes())
        return [[tvm.runtime.tensor(arg, device) if isinstance(arg, np.ndarray) else arg for arg in args]]

    def run(self, *given: Any) -> list[float]:
        *session, module, device, _, (args,) = given
        launch = functools.partial(module["main"], *args)
        launch()
        device.sync()
        got = {i: arg.numpy() for i, arg in enumerate(args) if hasattr(arg, "numpy")}
        if not self.results.exists():
            self.results.write_bytes(pickle.dumps(got))
        for i, wanted in pickle.loads(self.results.read_bytes()).items():
            compare(np, self.names[i], got[i], wanted, self.tolerance)
        if session or device != tvm.cuda() or gpu.why_no_gpu():
            return list(module.time_evaluator("main", device, 3, _ROUNDS, min_repeat_ms=5)(*args).results)
        return [micros / 1e6 for micros in timer.sample([launch], _ROUNDS)[0]]


def start() -> None:
    """Runs first in each process, where importing this module registers the pipeline and the intrinsics."""
