"""Other programs' config files: one description for each trainer, one editor for each file format."""
