"""One measurement each. A part saves its results, and returns the saved ones when asked again."""
