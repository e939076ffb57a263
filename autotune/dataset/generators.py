"""The global random generators of Python, NumPy and torch."""

import pickle
import random
import sys

import torch

from autotune.loading.shared import bytes_at


def global_states() -> tuple[object, ...]:
    """A value that changes whenever one of them is drawn from."""
    numpy = sys.modules.get("numpy")
    state = torch.get_rng_state()
    return (
        random.getstate(),
        bytes(bytes_at(state.data_ptr(), state.numel(), state)),
        pickle.dumps(numpy.random.get_state()) if numpy else None,
    )
