"""Deciding what to time and what to conclude. It reaches the world only through `measure.Measure`."""
