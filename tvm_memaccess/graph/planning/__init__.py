"""Decides which of a Relax function's operators share a kernel, and how their tensors lie in memory."""
