"""The requests that schedule primitives record, as versioned JSON in a block's or a loop's annotations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ..core.policy import Direction, Policy, decode, encode
from ..core.stored import from_json, to_json

PIPELINE = "memaccess.pipeline"  # on a loop
SAMPLED_STAGES = "memaccess.stages"  # on the same loop, since a sampled number cannot be part of the JSON
COARSEN = "memaccess.coarsen"  # on a loop that is bound to blocks
FOLD = "memaccess.fold"  # on a kernel's outermost bound loop
# Stock TVM ignores annotations that it does not know. These it takes for host code, which fails to compile.
_NEEDS_US = 'This schedule orders memory. Pass tir_pipeline="memaccess" to tvm.compile, or call ma.compile.'
TRIPWIRES = {"pragma_import_llvm": _NEEDS_US, "pragma_import_c": f"#error {_NEEDS_US}"}
ROUTES = ("cp.async", "bulk", "tensor", "registers")


@dataclass(frozen=True)
class Request:
    prefix: ClassVar[str]
    buffer: str

    @property
    def orders(self) -> bool:
        """Whether the request orders memory, so that ignoring it could give wrong results."""
        return False


@dataclass(frozen=True)
class HintRequest(Request):
    prefix = "memaccess.hint."
    direction: Direction
    block: str | None  # None means every block.
    policy: Policy

    @property
    def orders(self) -> bool:
        return bool(self.policy.order)


@dataclass(frozen=True)
class WarpStageRequest(Request):
    prefix = "memaccess.warp_stage."
    direction: ClassVar[Direction] = "load"
    block: str | None


@dataclass(frozen=True)
class ForwardRequest(Request):
    prefix = "memaccess.forward."


@dataclass(frozen=True)
class ConcurrentRequest(Request):
    prefix = "memaccess.concurrent."
    scope: str

    @property
    def orders(self) -> bool:
        return True


@dataclass(frozen=True)
class SwizzleRequest(Request):
    prefix = "memaccess.swizzle."


R = TypeVar("R", bound=Request)


def annotation_for(request: Request, annotations: Mapping[str, Any]) -> tuple[str, str]:
    """A key that `annotations` lacks, and the value to store under it."""
    stored = to_json(vars(request), default=encode)
    return f"{request.prefix}{len(requests_in(annotations, type(request)))}", stored


def without_tripwires(annotations: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in annotations.items() if key not in TRIPWIRES or x != TRIPWIRES[key]}


def requests_in(annotations: Mapping[str, Any], kind: type[R]) -> list[R]:
    """The requests in the order in which they were made."""
    keys = sorted((key for key in annotations if key.startswith(kind.prefix)), key=lambda k: (len(k), k))
    return [_read(kind, key, str(annotations[key])) for key in keys]


def _read(kind: type[R], key: str, text: str) -> R:
    with from_json(text, f"annotation {key}=") as stored:
        if stored.get("direction", "load") not in ("load", "store"):
            raise ValueError("unknown direction")
        Policy(order="relaxed", scope=stored.get("scope"))  # Raises for an unknown scope.
        return kind(**{name: decode(value) if name == "policy" else value for name, value in stored.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class FactorRequest:
    """Asks for `factor` blocks along one axis of the grid, or `factor` threads, to become one."""

    factor: int

    def encode(self) -> str:
        return to_json(vars(self))

    @staticmethod
    def decode(key: str, text: str) -> FactorRequest:
        with from_json(text, f"annotation {key}=") as stored:
            request = FactorRequest(**stored)
            if type(request.factor) is not int or request.factor < 1:
                raise ValueError("the factor is no positive integer")
            return request


@dataclass(frozen=True)
class PipelineRequest:
    """Asks for a loop to be pipelined.

    Attributes:
        origin: "user" must be honoured. "rule" is a preference. "tvm" replaces TVM's own pipeline through
            registers, and "tvm-async" its asynchronous one.
        number: For those two, which of the function's loops it is. It is never in a user's schedule.
        own_warp: A further warp starts the tensor copies.
    """

    stages: int | None = None
    via: str | None = None
    origin: str = "user"
    number: int | None = None
    own_warp: bool = False

    def encode(self) -> str:
        omitted = ("number", None), ("own_warp", False)
        return to_json({name: v for name, v in vars(self).items() if (name, v) not in omitted})

    @staticmethod
    def decode(text: str) -> PipelineRequest:
        with from_json(text, f"annotation {PIPELINE}=") as stored:
            request = PipelineRequest(**stored)
            if request.via not in (None, *ROUTES) or int(request.stages or 2) < 2:
                raise ValueError("unknown route or too few stages")
            return request
