"""Builds the statements of single operations on tiles whose layouts are known."""
