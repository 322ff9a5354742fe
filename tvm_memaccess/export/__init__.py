"""Writes a module as one CUDA file that people can read, and build without TVM."""
