"""What this process may use: GPUs, cores, memory, OS. Nothing here imports torch."""
