import io
import sys
import time

import pytest

from tvm_memaccess.build import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet", "shows"), [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)]
)
def test_only_a_long_build_on_a_terminal_shows_it(monkeypatch, stream, quiet, shows):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", output := stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    with progress.showing_progress("building kernels", 3) as advance:
        advance()
        deadline = time.time() + (20 if shows else 0.1)
        while "1/3" not in output.getvalue() and time.time() < deadline:
            time.sleep(0.01)
    assert ("building kernels" in output.getvalue() and "1/3" in output.getvalue()) == shows
    assert shows or not output.getvalue()
