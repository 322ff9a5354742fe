"""The requests that schedule primitives record, as versioned JSON in a block's or a loop's annotations."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ..errors import MemaccessError
from ..policy import Direction, Policy, decode, encode

_FORMAT = 1
PIPELINE = "memaccess.pipeline"  # It stands on a loop, as does the next.
SAMPLED_STAGES = "memaccess.stages"  # A number that a search draws cannot be part of a string.
ROUTES = ("cp.async", "bulk", "registers")


@dataclass(frozen=True)
class Request:
    prefix: ClassVar[str]
    buffer: str


@dataclass(frozen=True)
class HintRequest(Request):
    prefix = "memaccess.hint."
    direction: Direction
    block: str | None  # None means every block.
    policy: Policy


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


R = TypeVar("R", bound=Request)


def annotation_for(request: Request, annotations: Mapping[str, Any]) -> tuple[str, str]:
    """A key that `annotations` lacks, and the value to store under it."""
    stored = json.dumps({"version": _FORMAT, **vars(request)}, default=encode)
    return f"{request.prefix}{len(requests_in(annotations, type(request)))}", stored


def requests_in(annotations: Mapping[str, Any], kind: type[R]) -> list[R]:
    """The requests in the order in which they were made."""
    keys = sorted(
        (key for key in annotations if key.startswith(kind.prefix)), key=lambda key: (len(key), key)
    )
    return [_read(kind, key, str(annotations[key])) for key in keys]


def _read(kind: type[R], key: str, text: str) -> R:
    try:
        stored = json.loads(text)
        if stored.pop("version") != _FORMAT or stored.get("direction", "load") not in ("load", "store"):
            raise ValueError("unknown version")
        Policy(order="relaxed", scope=stored.get("scope"))
        return kind(**{name: decode(value) if name == "policy" else value for name, value in stored.items()})  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(key, text) from error


@dataclass(frozen=True)
class PipelineRequest:
    """Asks for a loop to be pipelined.

    Attributes:
        origin: "user" must be honoured. "rule" is a preference. "tvm" replaces TVM's own pipeline through
            registers, and "tvm-async" its asynchronous one.
        number: For those two, which of the function's loops it is. It is never in a user's schedule.
    """

    stages: int | None = None
    via: str | None = None
    origin: str = "user"
    number: int | None = None

    def encode(self) -> str:
        fields = {name: value for name, value in vars(self).items() if (name, value) != ("number", None)}
        return json.dumps({"version": _FORMAT, **fields})

    @staticmethod
    def decode(text: str) -> PipelineRequest:
        try:
            stored = json.loads(text)
            version, request = stored.pop("version"), PipelineRequest(**stored)
            if version != _FORMAT or request.via not in (None, *ROUTES) or int(request.stages or 2) < 2:
                raise ValueError("unknown version")
            return request
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _unreadable(PIPELINE, text) from error


def _unreadable(key: str, text: str) -> MemaccessError:
    return MemaccessError(
        f"Cannot read the annotation {key}={text!r}: it is damaged, or a newer tvm-memaccess wrote it."
    )
