"""Tuning a real job while it runs."""
