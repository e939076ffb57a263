"""Keeping decoded samples, or their costly parts, in memory that all workers share."""
