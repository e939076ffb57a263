"""A profile in words and pictures."""
