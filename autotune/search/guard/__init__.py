"""Keeps the files of a searched command as they were. Standard library only: it runs in the user's interpreter."""
