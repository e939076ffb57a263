"""Python 3.14 made forkserver Linux's default. Tests that name no start method are written for fork."""

import multiprocessing

# Not `set_start_method`, which a script could then no longer call.
multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
