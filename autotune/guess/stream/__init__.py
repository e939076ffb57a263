"""Streams. The real one advances in the trainer, and only the results of its costliest function are guessed."""
