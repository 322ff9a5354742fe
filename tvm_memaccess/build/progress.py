"""Shows on a terminal how far a long build has come."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2


@contextlib.contextmanager
def showing_progress(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of the `total` steps. The line is erased at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, progress

    counts = [progress.BarColumn(), progress.MofNCompleteColumn()] if total else []
    line = progress.Progress(
        progress.TextColumn(f"tvm-memaccess: {what}"),
        *counts,
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = line.add_task(what, total=total)
    timer = threading.Timer(_QUIET_SECONDS, line.start)
    timer.start()
    try:
        yield lambda: line.advance(task)
    finally:
        timer.cancel()
        timer.join()
        if line.live.is_started:
            line.stop()
