"""Works on whole modules: chooses each function's schedule, and adds our steps to Relax's pipeline."""
