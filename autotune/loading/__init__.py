"""Turning a sampler's indices into batches, under settings that can change between any two."""
