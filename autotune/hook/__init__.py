"""Reaching into an unchanged command. It runs in the command's interpreter, which needs only torch."""
