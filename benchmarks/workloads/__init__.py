"""Plain PyTorch workloads. Each `build()` returns `(loader, step)`, as `autotune search --model` expects."""
