import contextlib
import copy
import datetime
import io
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.profile.model import Profile
from autotune.report.terminal import print_report


def test_the_verdict_gives_the_gain_its_interval_and_its_price(words, searched):
    assert words(searched()).startswith(
        "The recommended pipeline is 3.00x as fast as yours (95% interval 2.80 to 3.20, 5 pairs), for 1.2 GB more RAM."
    )


def test_yours_both_answers_and_the_ceiling_stand_side_by_side_in_80_columns(screen, searched):
    lines = screen(searched()).splitlines()
    rows = [re.split(r"  +", line) for line in lines]
    assert ["Batches/s", "10.0", "15.0", "30.0", "40.0"] in rows
    assert ["Epoch", "100.0 s", "66.7 s", "33.3 s", "25.0 s"] in rows
    assert ["RAM", "400 MB", "700 MB (+300 MB)", "1.6 GB (+1.2 GB)", "-"] in rows
    assert all(len(line) <= 80 and line.isascii() and line == line.rstrip() for line in lines)


@pytest.mark.parametrize(
    "expected",
    [
        "Cache: holds 78% of the dataset, first epoch 70.0 s, later epochs 33.3 s.",
        "preparing samples 61.0 ###",
        "9.1 GB of shared memory. Fix: Raise --shm-size. (Could unlock about 3.4x; not confirmed.)",
        "Not checked - Pinning",
        "Advice - Preparing samples",
        "Notes - The files",
        "2 launches",
        "Log: logs/search.log",
        "loader = autotune.wrap(loader, 'mine.yaml')",
    ],
)
def test_each_part_of_the_evidence_is_shown(words, searched, expected):
    assert expected in words(searched())


def test_faults_in_the_users_settings_come_first(words, searched):
    fault = {"setting": "4 workers", "cause": "Each repeats the stream.", "fix": "Shard it."}
    shown = words(searched(verdict="own_settings_wrong", faults=[fault]))
    assert shown.startswith("Faults in your own settings - 4 workers: Each repeats the stream. Fix: Shard it. Change")


@pytest.mark.parametrize("verdict", ["at_ceiling", "no_gain", "too_noisy", "unconfirmed", "new", None, ["faster"]])
def test_no_gain_is_claimed_without_the_verdict_faster(words, searched, verdict):
    shown = words(searched(verdict=verdict))
    assert "as fast as" not in shown
    assert "3.00x" not in shown


@pytest.mark.parametrize(
    "gain",
    [None, 2, {"ratio": 2}, {"ratio": 1.1, "low": 0.9, "high": 1.3}, {"ratio": float("nan"), "low": 2, "high": 3}],
)
def test_no_gain_is_claimed_without_an_interval_above_one(words, searched, gain):
    assert words(searched(pipeline={"gain": gain})).startswith("This profile records no confirmed gain")


def test_removing_the_pipeline_leaves_the_loaders_gain(words, searched):
    shown = words(replace(searched(), pipeline=None))
    assert shown.startswith("The recommended loader is 1.50x")
    assert "3.00x" not in shown


def test_edited_settings_lose_the_gain_that_was_measured(words, searched):
    profile = searched()
    shown = words(replace(profile, pipeline={**profile.pipeline, "num_workers": 9}))
    assert shown.startswith("The `pipeline` settings were edited")
    assert "num_workers=9" in shown
    assert "3.00x" not in shown


def test_an_unknown_ram_price_is_called_unknown(words, searched):
    shown = words(searched(pipeline={"gain": {"ratio": 2, "low": 1.9, "high": 2.1}}))
    assert "(95% interval 1.90 to 2.10), at an unknown cost in RAM." in shown


def test_a_preset_shows_its_settings_and_says_that_they_were_not_measured(words):
    shown = words(Profile(loader={"num_workers": 2}, evidence={"measured": False, "advice": [{"Tip": "go slow"}]}))
    assert shown.startswith("These settings were not measured.")
    assert "loader: num_workers=2 Advice - Tip: go slow" in shown


def test_generated_data_is_owned_up_to(words, searched):
    assert "The data is generated, not yours." in words(searched({"model": "demo", "generated_data": True}))
    assert "generated" not in words(searched({"model": "demo", "generated_data": False}))


def test_users_text_is_neither_markup_nor_a_terminal_escape(screen, searched):
    shown = screen(searched(notes=["[red]x[/blue] :smile: \x1b[2J\x9b\u202e"]), "a\x1b]0;.yaml")
    assert r"[red]x[/blue] :smile: \x1b[2J\x9b\u202e" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_legacy_code_page_gets_what_it_lacks_spelled_out(searched):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp437")
    with contextlib.redirect_stdout(stream):
        print_report(searched({"name": "é猫"}), "mine.yaml")
    stream.seek(0)
    assert r"é\u732b" in stream.read()


def test_a_long_command_stays_on_one_line(screen, searched):
    command = ["python", "train.py", *(f"--option{i}" for i in range(20))]
    shown = screen(searched({"command": command, "trainer": "axolotl"}))
    assert f"autotune run --profile mine.yaml -- {' '.join(command)}\n" in shown
    assert "autotune export mine.yaml --for axolotl\n" in shown


ODD = st.recursive(
    st.sampled_from([None, True, -1, 0, 10**400, 1e-320, 1e308, b"x", "\ud800", datetime.date(2020, 1, 1)])
    | st.floats()
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([1, None, "cause"]), inner, max_size=2),
    max_leaves=3,
)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@settings(max_examples=60)
@given(changes=st.lists(st.tuples(st.integers(0, 999), ODD), min_size=4, max_size=12))
def test_oddly_typed_values_never_stop_the_report(searched, changes):
    profile = searched({"command": ["python"], "trainer": "timm", "samples": 1, "name": "x", "ranks": 2}, trials=[])
    places = [*_places(profile.evidence), *_places(profile.workload)]
    for index, value in changes:
        node, key = places[index % len(places)]
        node[key] = copy.deepcopy(value)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        print_report(profile, "mine.yaml")
    assert "autotune export mine.yaml" in stream.getvalue()


@pytest.mark.parametrize("advice", [["The step is the limit."], ["long " * 90] * 5])
def test_keeping_the_settings_takes_under_twelve_lines_and_show_has_the_rest(searched, screen, advice):
    profile = searched(verdict="no_gain", advice=advice)
    brief = screen(profile, may_be_brief=True)
    assert (len(brief.splitlines()) < 12, "--shm-size" in brief, "autotune show mine.yaml" in brief) == (True,) * 3
    assert "Where the time goes" in screen(profile)


def test_an_unconfirmed_search_gives_its_best_reading_and_why_it_ended(searched, words):
    best = {"setting": "8 workers", "batches_per_second": 38.0}
    shown = words(searched(verdict="unconfirmed", ended_because="the search was interrupted.", best_unconfirmed=best))
    assert "the search was interrupted. The best reading, unconfirmed, was 3.8x, with 8 workers" in shown
    assert ("--budget" in shown, "Next (optional" in shown) == (False, False)


def test_an_unreliable_search_opens_with_why_and_promises_no_gain(searched, words):
    shown = words(searched(unreliable_because="loading keeps writing files."))
    assert shown.startswith("These speeds and settings may not hold in the real job: loading keeps writing files.")
    assert "as fast as yours" not in shown
    ended = {"verdict": "unconfirmed", "ended_because": "the search was interrupted."}
    assert "keeps writing files." in words(searched(unreliable_because="loading keeps writing files.", **ended))


def test_a_gain_in_another_loader_is_the_headline(searched, words):
    other = searched({"loader": "train.py:40"}).to_dict()
    shown = words(searched({"other_loaders": {"id": other}}, verdict="at_ceiling"))
    assert shown.startswith("Keep the first loader's settings. The loader at train.py:40 gets 2 pooled workers")
