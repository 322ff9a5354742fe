"""What the cache keeps of one model: its Relax functions and its kernels once lowered, and their cubins.

A hit hands those to TVM's code generators again, so it returns what a fresh build does.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import ir
from tvm_ffi.serialization import from_json_graph_str

from ..core import records
from ..core.arch import arch_of
from ..core.errors import MemaccessError, warnings_so_far
from ..core.options import Options, as_module, module_options, options_of
from ..graph.automatic import is_relax
from ..graph.legalizations import legalized_samples
from ..graph.schedules import Unassembled
from ..ir.nodes import bodies_of, nodes_in, prim_funcs
from ..passes.lowering import MEMO
from . import cache, nvrtc, toolchain
from .environment import assembling_through

_MOST_CONSTANT_BYTES = 64 << 20
_KERNELS_WORTH_THREADS = 8
_MODULES = "relax.json", "kernels.json"


def _key(mod: tvm.IRModule, target: Any, *more: object) -> str | None:
    """None if the build is not to be kept."""
    context = tvm.transform.PassContext.current()
    constants = nodes_in(bodies_of(mod), ir.GenericConst)
    tensors = (x.value for x in constants if hasattr(x.value, "__dlpack__"))
    size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
    if (
        context.instruments
        or size > _MOST_CONSTANT_BYTES
        or tvm.get_global_func("tvm_callback_cuda_postproc", True)
    ):
        return None
    try:
        settings = [module_options(mod), *(options_of(func, mod) for _, func in prim_funcs(mod))]
        folders = sorted({os.fspath(options.records) for options in settings if options.records})
        tuned = [Path(folder, name).read_bytes() for folder in folders for name in records.FILES]
        passes = (
            context.opt_level,
            list(context.required_pass),
            list(context.disabled_pass),
            ir.save_json(context.config),
        )
        versions = (
            cache.our_source(),
            tvm.__version__,
            nvrtc.version(),
            *map(os.environ.get, nvrtc.VARIABLES),
        )
        with target:
            modules = map(ir.save_json, (mod, legalized_samples(mod)))
        rest = repr((settings[0].safe, passes, versions, more))
        return cache.digest([*modules, str(target), rest, *tuned])
    except Exception:  # The build itself will say what is wrong, if anything is.
        return None


class Entry:
    """One build. Without a `key`, it only passes the work on.

    Attributes:
        lowered: The module that the build handed to TVM, and what our pipeline made of its kernels.
    """

    def __init__(self, arch: str, key: str | None = None) -> None:
        self.arch, self.key, self.folder, self.warnings = arch, key, cache.folder(), warnings_so_far()
        self.lowered, self.cubins = list[tvm.IRModule](), dict[str, bytes]()
        if key and self.folder and (parts := cache.read(self.folder, key)):
            with contextlib.suppress(Exception):
                # The key has TVM's version, so the slow upgrade in `load_json` is not needed.
                self.lowered = [from_json_graph_str(parts.pop(name).decode()) for name in _MODULES]
                self.cubins = parts
        self.is_hit = bool(self.lowered)

    @staticmethod
    def of(mod: Any, target: Any, options: Options | None, arch: str, *more: object) -> Entry:
        is_kept = cache.folder() and is_relax(mod) and arch_of(target).is_cuda and cache.most_bytes()
        return Entry(arch, _key(as_module(mod, options), target, arch, *more) if is_kept else None)

    def cubin(self, cuda: str) -> bytes:
        if (name := cache.digest([cuda])) not in self.cubins:
            has_many = cuda.count("__global__") >= 2 * _KERNELS_WORTH_THREADS  # Each is declared first.
            flags = [f"--split-compile={toolchain.jobs()}"] if has_many else []
            try:
                self.cubins[name] = toolchain.to_cubin(cuda, self.arch, *flags)
            except MemaccessError as error:
                raise Unassembled(str(error)) from error
        return self.cubins[name]

    def built(self, lowered: tvm.IRModule, make: Callable[[tvm.IRModule], Any]) -> Any:
        kernels = self.lowered[1:] if self.is_hit else []
        token = MEMO.set(kernels if self.key else None)
        try:
            with assembling_through(self.cubin):
                executable = make(lowered)
        finally:
            MEMO.reset(token)
        self.lowered = [lowered, *kernels]
        return executable

    def rebuilt(self, make: Callable[[tvm.IRModule], Any]) -> Any:
        """What a hit builds. None for a miss, which an entry that TVM rejects becomes."""
        if self.is_hit:
            with contextlib.suppress(Exception):
                return self.built(self.lowered[0], make)
        self.is_hit, self.lowered, self.cubins = False, [], {}
        return None

    def store(self) -> None:
        """A build that warned is not kept, so that the next one warns too."""
        is_whole = len(self.lowered) == len(_MODULES)
        if self.key and self.folder and is_whole and self.warnings == warnings_so_far():
            with contextlib.suppress(Exception):  # A module may hold an object that TVM cannot serialise.
                texts = (ir.save_json(mod).encode() for mod in self.lowered)
                cache.write(self.folder, self.key, dict(zip(_MODULES, texts, strict=True)) | self.cubins)
