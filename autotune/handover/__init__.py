"""Moving a batch from a worker to the trainer, through shared memory."""
