"""What must happen before TVM is imported: a version check, and finding the CUDA runtime."""

import contextlib
import sys
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

REQUIRED = {"apache-tvm-ffi": ">=0.1.14.post0,<0.1.15", "apache-tvm": "==0.27.*"}


def _installed(name: str) -> str | None:
    """Prefer metadata to an import, since a mismatched pair can crash while it loads."""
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


def load_cuda_runtime() -> None:
    """TVM looks for libcudart once, at import, and not in pip's folders."""
    if "tvm" not in sys.modules:
        with contextlib.suppress(ImportError, RuntimeError):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            load_nvidia_dynamic_lib("cudart")


check_versions()
load_cuda_runtime()
