"""Benchmarks of the device beside the stock paths."""
