"""Whether a setting delivers the same data as the user's own. Runs in the training process."""
