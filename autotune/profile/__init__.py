"""Settings, evidence and their file format."""
