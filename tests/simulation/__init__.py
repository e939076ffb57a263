"""A simulated machine and workload, for sizes of machine that are not at hand and for testing without a clock."""
