"""Settings, speed, memory, vetoes and findings. Nothing here does I/O or reads a clock."""
