"""What runs inside a real job: its loaders, and what we do to each."""
