"""Runs kernels: `ma.check`, `ma.benchmark` and `ma.l2_window` on a GPU, and `ma.simulate` on the CPU."""
