"""The versioned JSON in which options, tuned choices and schedule requests are stored."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .errors import MemaccessError

_VERSION = 1


def to_json(fields: Mapping[str, Any], default: Callable[[Any], Any] | None = None) -> str:
    return json.dumps({"version": _VERSION, **fields}, default=default)


@contextlib.contextmanager
def from_json(text: str, subject: str, fix: str = "") -> Iterator[dict[str, Any]]:
    """Yields the stored fields. An error here or in the `with` block is raised as damage to `subject`."""
    try:
        fields = json.loads(text)
        if fields.pop("version") != _VERSION:
            raise ValueError("unknown version")
        yield fields
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it is damaged, or a newer tvm-memaccess wrote it. {fix}".rstrip()
        raise MemaccessError(f"Cannot read the {subject}{text!r}: {cause}") from error
