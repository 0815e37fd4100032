"""Models that are written once, and run in anydiff, PyTorch and JAX. `python -m benchmarks` compares them."""
