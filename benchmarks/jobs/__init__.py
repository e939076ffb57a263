"""Whole jobs in plain PyTorch, to be run with and without `autotune run`. Each prints its figures as JSON."""
