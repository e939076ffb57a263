"""For every Python that the tests start."""

import gc
import sys


def keep_survivors(phase, collection):
    """A fifth of a short launch would go on collections that walk torch again, as it is imported and at the exit."""
    if phase == "stop" and collection["generation"] < 2:
        gc.freeze()


gc.set_threshold(20_000)  # imports make this many objects, and the tests' scripts do not
if sys.version_info >= (3, 11):  # before, a stream's stage is found through the collector
    gc.callbacks.append(keep_survivors)

if sys.platform == "linux" and sys.version_info >= (3, 14):  # tests that name no start method are written for fork
    import multiprocessing

    # Not `set_start_method`, which a script could then no longer call.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
