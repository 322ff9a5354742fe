"""`ma.tune`, which times candidates and records them, and `ma.builder`, for MetaSchedule's searches."""

import contextlib
import functools
import os
import pickle
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from tvm import tirx

from ..core.arch import arch_of, as_target
from ..core.choices import STOCK, Choice
from ..core.errors import MemaccessError
from ..core.options import Options, as_module, options_of
from ..core.records import FAILED, Record, Writer, best_of, records_for
from ..graph.automatic import fused, is_relax
from ..ir.nodes import prim_funcs
from ..runtime import gpu
from ..runtime.arrays import to_array
from ..runtime.program import Signature, entry_name
from . import workers
from .candidates import Candidates, module_for, random_arguments

_TIMEOUT = 120  # seconds to build or to run one candidate


@dataclass(frozen=True)
class Trial:
    """One candidate of one function.

    Attributes:
        choice: "stock", "default", or how it differs from the default, as in "stages=4".
        micros: The median time of a call, or None if it failed.
        error: Why it failed to build, crashed or was wrong.
        best: Whether `ma.compile` will use it.
    """

    function: str
    choice: str
    micros: float | None
    error: str | None
    best: bool


def builder(*, options: Options | None = None, **settings: Any) -> Any:
    """MetaSchedule's `LocalBuilder` over our pipeline, so that the primitives take effect in your search.

    `settings` go to `LocalBuilder`.
    """
    from tvm.s_tir import meta_schedule as ms

    settings = {"timeout_sec": _TIMEOUT, "initializer": workers.start, **settings}
    return ms.builder.LocalBuilder(**settings, f_build=functools.partial(workers.build, options))


def tune(
    mod: Any,
    target: Any,
    work_dir: str | os.PathLike[str],
    *args: Any,
    sizes: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    rpc: Any = None,
    options: Options | None = None,
) -> list[Trial]:
    """Time each function under other policies, stages, widths and thread counts, and as stock TVM builds it.

    Every candidate runs in another process, and must give stock's results. Each is recorded in `work_dir`
    at once, so a second call goes on where the first ended. Compile with `ma.Options(records=work_dir)` to
    get the best. Progress goes to stderr.

    Args:
        args: The leading arguments of the TIR function `main`. The others, and those of other functions,
            are random.
        sizes: The value of each symbolic size and scalar parameter that `args` leave open, by name.
        tolerance: As in `ma.check`.
        rpc: A `meta_schedule.runner.RPCConfig`, to spread the candidates over a tracker's servers.
    """
    target = as_target(target)
    mod = as_module(mod, options)
    if args and is_relax(mod):
        raise MemaccessError(
            "tune: a Relax module's kernels run on random data. Pass sizes, and no arguments."
        )
    if rpc is None and arch_of(target).is_cuda:
        gpu.require_cupy("ma.tune without rpc")
    functions = dict(prim_funcs(fused(mod, target) if is_relax(mod) else mod))
    if not functions:
        raise MemaccessError("tune: the module has no kernel.")
    given = {entry_name(mod): args} if args else {}
    makers = {key: _arguments(key, f, given.get(key, ()), dict(sizes or {})) for key, f in functions.items()}
    columns = TextColumn("{task.description}", markup=False), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True))
    trials = []
    with tempfile.TemporaryDirectory() as scratch, progress:
        search = _Search(target, Path(work_dir), Path(scratch), rpc, progress)
        for name, func in sorted(functions.items()):
            func = replace(options_of(func, mod), records=None).attach(func)
            bench = workers.Bench(Path(scratch), tuple(param.name for param in func.params), tolerance)
            trials += search.run(name, func, bench, makers[name])
    return trials


def _arguments(name: str, func: tirx.PrimFunc, args: Sequence[Any], sizes: dict[str, Any]) -> Any:
    """Checks the given arguments, and returns a function that adds random ones for the rest."""
    given: list[Any] = [arg if isinstance(arg, int | float) else _on_host(arg) for arg in args]
    Signature(func).missing(given)
    for param, arg in zip(func.params, given, strict=False):
        pairs = zip(param.shape, arg.shape, strict=True) if tirx.is_buffer_var(param) else [(param, arg)]
        sizes |= {var.name: value for var, value in pairs if isinstance(var, tvm.ir.Var)}
    make = random_arguments(name, func, sizes)
    return lambda: [*given, *make()[len(given) :]]


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray | np.generic) or gpu.why_no_gpu():
        return to_array(np, array)
    return to_array(gpu.require_cupy("ma.tune"), array).get()


def _last_line(message: str) -> str:
    return message.strip().splitlines()[-1]


class _Search:
    def __init__(self, target: Any, folder: Path, scratch: Path, rpc: Any, progress: Progress) -> None:
        self.target = target
        self.folder = folder
        self.scratch = scratch
        self.rpc = rpc
        self.progress = progress
        self.servers = 1
        if rpc is not None:
            try:
                self.servers = rpc.count_num_servers(allow_missing=False)
            except (ValueError, AttributeError, OSError, RuntimeError) as error:
                raise MemaccessError(f"tune: rpc gives no server: {' '.join(str(error).split())}") from None
        self.writer = Writer(folder)

    @functools.cached_property
    def builder(self) -> Any:
        return builder()

    def run(self, name: str, func: tirx.PrimFunc, bench: workers.Bench, arguments: Any) -> list[Trial]:
        task = self.progress.add_task(name, total=None)
        candidates = Candidates(func, self.target)
        errors: dict[Choice | None, str] = {}
        bench.results.unlink(missing_ok=True)
        tried = candidates.first()
        for turn in ("first", "combined"):
            known = {r.choice: r.seconds for r in self._records(func) if r.choice}
            tried += candidates.combined(known) if turn == "combined" else []
            todo = [choice for choice in tried if choice not in known]
            self.progress.update(task, total=len(tried), completed=len(tried) - len(todo))
            if todo:
                (self.scratch / "arguments").write_bytes(pickle.dumps(arguments()))
            for choice, seconds, error in self._measured(name, func, bench, todo) if todo else ():
                if choice not in known:
                    self.writer.add(func, self.target, choice, seconds or [FAILED])
                    errors[choice] = error
                    outcome = f"{statistics.median(seconds) * 1e6:.1f} µs" if seconds else f"failed: {error}"
                    self.progress.console.print(f"{name}: {choice}: {outcome}", markup=False, highlight=False)
                    self.progress.advance(task)
        records = self._records(func)
        return [
            Trial(name, str(r.choice), None, errors.get(r.choice, "it failed in an earlier run"), False)
            if r.seconds >= FAILED
            else Trial(name, str(r.choice), r.seconds * 1e6, None, r is best_of(records))
            for r in records
        ]

    def _records(self, func: tirx.PrimFunc) -> list[Record]:
        return [record for record in records_for(self.folder, func, self.target) if record.choice]

    def _measured(
        self, name: str, func: tirx.PrimFunc, bench: workers.Bench, todo: list[Choice]
    ) -> Iterator[tuple[Choice, list[float], str]]:
        """Builds and times the choices. Stock runs first and alone, since it gives the reference."""
        from tvm.s_tir import meta_schedule as ms

        if not bench.results.exists():
            todo = list(dict.fromkeys([STOCK, *todo]))
        built = self.builder.build([ms.builder.BuilderInput(module_for(func, c), self.target) for c in todo])
        pending = list(zip(todo, built, strict=True))
        runner: Any = None
        with contextlib.ExitStack() as cleanup:
            for path in (result.artifact_path for result in built if result.artifact_path):
                cleanup.callback(shutil.rmtree, Path(path).parent, ignore_errors=True)
            while pending:
                count = self.servers if bench.results.exists() else 1
                batch, pending = pending[:count], pending[count:]
                if runner is None:
                    runner = self._runner(bench)
                    cleanup.callback(runner.pool.shutdown)  # Left to the garbage collector, it can deadlock.
                device = "cpu" if "cpu" in self.target.keys else self.target.kind.name
                paths = (build.artifact_path for _, build in batch if build.artifact_path)
                futures = iter(runner.run([ms.runner.RunnerInput(path, device, []) for path in paths]))
                for choice, build in batch:
                    result = next(futures).result() if build.artifact_path else build
                    error = _last_line(result.error_msg) if result.error_msg else ""
                    if error and choice == STOCK:
                        raise MemaccessError(
                            f"tune: {name} fails as stock TVM builds it, so there is no reference: {error}"
                        )
                    if error and not self.rpc:  # A fault leaves the process with a broken CUDA context.
                        runner.pool.shutdown()
                        runner = None
                    yield choice, [] if error else [float(s) for s in result.run_secs], error

    def _runner(self, bench: workers.Bench) -> Any:
        from tvm.s_tir import meta_schedule as ms

        hooks = dict(f_alloc_argument=bench.allocate, f_run_evaluator=bench.run, initializer=workers.start)
        if self.rpc is None:
            return ms.runner.LocalRunner(_TIMEOUT, **hooks)
        return ms.runner.RPCRunner(self.rpc, max_workers=self.servers, **hooks)
