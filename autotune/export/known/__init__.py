"""What each trainer reads. Nothing here edits a file."""
