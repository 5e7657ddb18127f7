"""Backends that run a model: transformers' code on padded or packed examples, and numba kernels for CPUs."""
