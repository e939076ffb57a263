"""Times autotune against stock PyTorch and its peers. Run `python -m benchmarks --help`."""
