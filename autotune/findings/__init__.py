"""What can be found against a way of loading, and the words for it."""
