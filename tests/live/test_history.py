from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.job.live.history import History
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings

OWN, TUNED = Settings(), Settings(4, 2)


def recorded(readings, gap):
    """With the moments at which the profile was due."""
    now, saves = 0, []
    history = History(OWN, lambda: now, lambda: 2 * 10**9)
    for reading in readings:
        now += gap
        if history.note(reading, reading.settings):
            saves.append(now)
    return history.timeline(), saves


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(100, 3000), st.sampled_from([0.1, 3, 200]))
def test_a_run_of_any_length_keeps_its_shape_in_a_bounded_size(count, gap):
    timeline, saves = recorded([Reading(OWN, 1, 3)] * count + [Reading(TUNED, 1, 0)] * count, gap)
    stretches, end = timeline.stretches, 2 * count * gap
    assert 30 < len(stretches) <= 240
    assert {(one.idle, one.workers) for one in stretches if one.seconds < 0.45 * end} == {(0.75, 0)}
    assert {(one.idle, one.workers) for one in stretches if one.seconds > 0.55 * end} == {(0, 4)}
    assert abs(stretches[-1].seconds - end) < gap / 2
    assert stretches[-1].ram_gb == 2
    assert [(round(one.seconds / gap), one.setting) for one in timeline.changes] == [(count + 1, TUNED.describe())]
    assert end - saves[-1] <= min(60, max(2, end / 10)) + gap


def test_of_very_many_changes_the_first_and_the_latest_stay():
    timeline, _ = recorded([Reading(Settings(count, 2), 1) for count in range(1, 501)], 1)
    assert [one.seconds for one in timeline.changes] == [*range(1, 21), *range(481, 501)]
