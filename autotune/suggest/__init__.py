"""A starting profile without any training: a preset, scaled down to the machine."""
