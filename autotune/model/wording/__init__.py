"""The words for every finding."""
