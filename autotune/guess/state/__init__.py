"""What loading can read and write in memory, and noticing that some of it has changed."""
