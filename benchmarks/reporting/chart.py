"""Each pick's speed as a share of the ceiling."""

import io
from collections.abc import Mapping

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.arithmetic import paired_ratio
from benchmarks.reporting.speed_tables import TITLES
from benchmarks.store import Saved

_COLOURS = {"default": "#bbbbbb", "loadtune": "#e69f00", "grid": "#0072b2", "best": "#009e73"}
_BAR_WIDTH = 0.2


def chart(races: Mapping[str, Saved]) -> bytes:
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}]):
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        axes = figure.add_subplot()
        for slot, (key, colour) in enumerate(_COLOURS.items()):
            shares = {
                place + (slot - 1.5) * _BAR_WIDTH: paired_ratio(race["speeds"][key], race["speeds"]["ceiling"]).value
                for place, race in enumerate(races.values())
                if key in race["speeds"]
            }
            if shares:
                axes.bar(list(shares), list(shares.values()), _BAR_WIDTH, color=colour, label=TITLES[key])
        axes.axhline(1, color="#444444", linestyle="--", linewidth=1)
        axes.set_xticks(range(len(races)), list(races))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel("speed, against data that costs nothing")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
        drawn = io.BytesIO()
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()
