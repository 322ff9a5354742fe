"""Each module times some parts of a suite, prints their tables, and holds their targets.

`workloads()` returns the names of each part's workloads. `run(chosen, options)` gets some of those, in the
same form, and returns a message for each target that is missed.
"""
