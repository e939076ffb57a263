"""Finding the lines of the user's code that take the loading time."""
