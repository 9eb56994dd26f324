"""A paper's tables and figures, from the results on one or several benchmarks."""
