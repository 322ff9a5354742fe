"""Turns loops that stage tiles in shared memory into cp.async, register or bulk-copy pipelines."""
