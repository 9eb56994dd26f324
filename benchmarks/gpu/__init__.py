"""`python -m benchmarks gpu`: sotlab's throughput on a GPU, beside its peers and two ceilings."""
