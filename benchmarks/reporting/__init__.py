"""Saved results as tables, targets and a chart."""
