"""Kernels written with `ma.tile`. Each is an example, a test and a benchmark."""
