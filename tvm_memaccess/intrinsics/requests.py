"""Cache hints as a schedule stores them: one versioned string annotation each, on the root block."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import MemaccessError
from ..policy import Direction, Policy, decode, encode

_PREFIX = "memaccess.hint."
_FORMAT = 1


@dataclass(frozen=True)
class HintRequest:
    buffer: str
    direction: Direction
    block: str | None  # None means every block.
    policy: Policy


def annotation_for(request: HintRequest, annotations: Mapping[str, Any]) -> tuple[str, str]:
    """A key that `annotations` lacks, and the value to store under it."""
    stored = {"version": _FORMAT, **vars(request), "policy": encode(request.policy)}
    return f"{_PREFIX}{len(requests_in(annotations))}", json.dumps(stored)


def requests_in(annotations: Mapping[str, Any]) -> list[HintRequest]:
    """The requests in the order in which they were made."""
    keys = sorted((key for key in annotations if key.startswith(_PREFIX)), key=lambda key: (len(key), key))
    return [_read(key, str(annotations[key])) for key in keys]


def _read(key: str, text: str) -> HintRequest:
    try:
        stored = json.loads(text)
        if stored["version"] != _FORMAT or stored["direction"] not in ("load", "store"):
            raise ValueError("unknown version")
        return HintRequest(stored["buffer"], stored["direction"], stored["block"], decode(stored["policy"]))
    except (ValueError, KeyError, TypeError) as error:
        raise MemaccessError(
            f"Cannot read the annotation {key}={text!r}: it is damaged, or a newer tvm-memaccess wrote it."
        ) from error
