"""What building changes for the whole process. Importing this checks versions and loads CUDA."""

import contextlib
import ctypes
import inspect
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import import_module, metadata, util
from pathlib import Path

from packaging.specifiers import SpecifierSet

REQUIRED = {"apache-tvm-ffi": ">=0.1.14.post0,<0.1.15", "apache-tvm": "==0.27.*"}
_NVRTC_OPTIONS = "TVM_CUDA_NVRTC_EXTRA_OPTS"
_HOOK = "tvm_callback_cuda_compile"
_HOOK_LOCK = threading.Lock()
_assemblers: dict[int, Callable[[str], bytes]] = {}  # by thread
_outer_hook: list[Callable[[str], bytes]] = []  # the one that those stand in for


def _installed(name: str) -> str | None:
    """A package's version. It is read from metadata if possible, since a wrong one can crash on import."""
    module = name.removeprefix("apache-").replace("-", "_")
    if module not in sys.modules:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    try:
        return str(import_module(module).__version__)  # Loaded already, or built from source.
    except (ImportError, AttributeError):
        return None


def check_versions() -> None:
    for name, wanted in REQUIRED.items():
        found = _installed(name)
        if found is None or not SpecifierSet(wanted).contains(found, prereleases=True):
            pins = " ".join(f"'{package}{pin}'" for package, pin in REQUIRED.items())
            message = f"tvm-memaccess needs {name}{wanted} but found {found or 'none'}: pip install {pins}"
            raise ImportError(message) from None


def pip_cuda() -> Path | None:
    """The folder of pip's packages for CUDA 13."""
    spec = util.find_spec("nvidia")
    folders = (Path(folder, "cu13") for folder in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if (folder / "include" / "cuda_runtime.h").exists()), None)


def load_cuda(name: str) -> None:
    """Loads a CUDA 13 library. cuda.pathfinder alone would accept an older one that torch has loaded."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(f"lib{name}.so.13", os.RTLD_NOLOAD)
        return
    if (root := pip_cuda()) and (path := root / "lib" / f"lib{name}.so.13").exists():
        for library in (path, *path.parent.glob(f"lib{name}-builtins.so.13*")):  # NVRTC opens that by name.
            ctypes.CDLL(str(library))
        return
    with contextlib.suppress(OSError):
        ctypes.CDLL(f"lib{name}.so.13")
        return
    with contextlib.suppress(ImportError, RuntimeError):  # It also knows conda's folders and CUDA_HOME.
        import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)


def use_headers_in(root: Path) -> None:
    """Makes TVM's NVRTC calls find CUDA's headers in a folder of pip's, through two environment variables."""
    extra = f"{shlex.quote(f'-I{root}/include/cccl')} {os.environ.get(_NVRTC_OPTIONS, '')}"
    os.environ.update({"CUDA_PATH": str(root), _NVRTC_OPTIONS: extra})


def has_postprocessor() -> bool:
    """Whether the user has a hook that edits a module's CUDA."""
    return bool(import_module("tvm").get_global_func("tvm_callback_cuda_postproc", allow_missing=True))


def has_own_assembler() -> bool:
    """Whether the user has a hook in place of TVM's call of NVRTC, or has asked TVM for nvcc."""
    with _HOOK_LOCK:
        hook = (
            _outer_hook[0] if _assemblers else import_module("tvm").get_global_func(_HOOK, allow_missing=True)
        )
    is_tvms = import_module("tvm.support.nvcc").tvm_callback_cuda_compile.same_as(hook)
    return not is_tvms or os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() != "nvrtc"


@contextlib.contextmanager
def assembling_through(assemble: Callable[[str], bytes]) -> Iterator[None]:
    """For a while, TVM gets from `assemble` the cubins of the CUDA that this thread gives it."""
    tvm = import_module("tvm")
    thread = threading.get_ident()
    with _HOOK_LOCK:
        if not _assemblers:
            _outer_hook[:] = [tvm.get_global_func(_HOOK)]
            tvm.register_global_func(_HOOK, _assemble_for_this_thread, override=True)
        _assemblers[thread] = assemble
    try:
        yield
    finally:
        with _HOOK_LOCK:
            del _assemblers[thread]
            if not _assemblers:
                tvm.register_global_func(_HOOK, _outer_hook[0], override=True)


def _assemble_for_this_thread(cuda: str) -> bytes:
    return _assemblers.get(threading.get_ident(), _outer_hook[0])(cuda)


def name_frozen_modules() -> None:
    """Fills a cache of `inspect`, without which importing dlight's tensor intrinsics takes minutes.

    The script parser calls inspect.stack() for each of them, and for every frame of the import system
    `inspect` searches all loaded modules in vain, of which CuPy and torch bring thousands.
    """
    cache = getattr(inspect, "modulesbyfile", {})
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        cache.setdefault(f"<frozen {name}>", name)


check_versions()
if "tvm" not in sys.modules:  # TVM looks for libcudart once, at import, and not in pip's folders.
    load_cuda("cudart")
load_cuda("nvrtc")
