"""Editors that change named values and leave every other byte as it is."""
