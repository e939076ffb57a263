"""Starting a workload, watching it, and ending every process of it."""
