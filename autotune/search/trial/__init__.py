"""The side of a trial that lives in the training process. It needs only torch and the standard library."""
