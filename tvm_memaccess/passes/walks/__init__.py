"""Speeds up long serial loops over global memory, in kernels that have too few threads for the GPU."""
