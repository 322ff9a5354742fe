"""What is timed: kernels, operators, models and their peers. The tests use them too."""
