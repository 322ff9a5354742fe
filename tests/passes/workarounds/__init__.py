"""Shows that stock TVM still has each fault that a module of `passes/workarounds/` avoids.

These tests assert what is wrong. When one fails after an upgrade, TVM may have mended that fault, and its
workaround may be able to go.
"""
