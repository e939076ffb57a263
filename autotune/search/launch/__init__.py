"""Running a workload: the supervisor here, and under `inside` the meter in the training process."""
