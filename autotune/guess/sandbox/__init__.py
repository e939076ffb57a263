"""Keeping a guess from leaving a trace outside its process, and learning which files it read."""
