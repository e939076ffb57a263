"""The measurements. Each gives one row of a table for a workload."""
