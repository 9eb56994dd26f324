"""Datasets: annotations, frames and the directory layouts of the benchmarks."""
