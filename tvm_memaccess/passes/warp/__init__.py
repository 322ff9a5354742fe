"""Replaces shared memory with registers and shuffles, and lowers cross-thread reductions."""
