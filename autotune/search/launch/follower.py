"""A node without rank 0: it keeps starting the command until the leading node has finished."""

import math
import time

from autotune.errors import AutotuneError
from autotune.profile.model import Profile
from autotune.profile.validation import SECTIONS
from autotune.search.launch.failures import with_last_lines
from autotune.search.launch.launch import LaunchEnded
from autotune.search.launch.launcher import Launcher
from autotune.search.mailbox import FinishOrder
from autotune.tuning.measure import OutOfTime

_MOST_FAILED_JOINS = 3
_LEAST_JOIN_SECONDS = 120.0
_ACKNOWLEDGE_SECONDS = 1.0  # for all ranks here to tell the leader that they have heard


def follow(launcher: Launcher, launch_seconds: float) -> Profile:
    join_seconds = max(_LEAST_JOIN_SECONDS, 5 * launch_seconds)
    failed_joins, output = 0, ""
    while failed_joins < _MOST_FAILED_JOINS:
        launch = launcher.current or launcher.start()
        failed_joins += 1
        try:
            launch.wait_for(["follower"], time.monotonic() + join_seconds)
            failed_joins = 0
            order: FinishOrder = launch.wait_for(["final"], math.inf)
        except (LaunchEnded, OutOfTime) as reason:
            output = launcher.end()
            if isinstance(reason, OutOfTime):
                break
        else:
            time.sleep(_ACKNOWLEDGE_SECONDS)
            if order.profile is None:
                raise AutotuneError(f"The search failed on the first node: {order.error}")
            return Profile(**{name: order.profile[name] for name in SECTIONS})
    raise with_last_lines(
        "Lost the first node, which leads the search. Its output has the result or the cause.", output, launcher.log
    )
