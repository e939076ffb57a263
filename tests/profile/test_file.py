import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import AutotuneError, Profile, load_profile
from autotune.units import parse_size

CLEAN = "format: 1\nloader:\n  num_workers: 4  # größer\npipeline:\n  cache_ram_gb: 1e-1\n"


def load(tmp_path, content):
    path = tmp_path / "mein prøfil.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_profile(path)


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.encode("utf-16"), "---\n" + CLEAN + "options:\n"],
    ids=["clean", "BOM", "CRLF", "UTF-16", "marker and empty section"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content) == Profile(loader={"num_workers": 4}, pipeline={"cache_ram_gb": 0.1})


BOMB = "format: 1\nevidence:\n  a0: &a0 {x: 1}\n" + "".join(
    f"  a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30)
)
CHAIN = "format: 1\nworkload:\n  a0: &a0 x\n" + "".join(f"  a{n}: &a{n} <*a{n - 1} >\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not a profile"),
        ("loader: {}", "format: 1"),
        ("format: 2\nnew: 1", "Upgrade autotune"),
        ("format: true", "`format` is True"),
        ("format: 1\nloader: {num_worker: 2}", "Did you mean `num_workers`"),
        ("format: 1\nnum_workers: 2", "Move it under `loader`"),
        ("format: 1\nloader: {cache_ram_gb: 2}", "Move it under `pipeline`"),
        ("format: 1\nloader: {num_workers: '4'}", "`loader.num_workers` is '4'"),
        ("format: 1\nloader: {num_workers: true}", "whole number"),
        ("format: 1\nloader: {num_workers: 2, prefetch_factor: 0}", "prefetch_factor"),
        ("format: 1\nloader: {num_workers: 0, prefetch_factor: 2}", "needs workers"),
        ("format: 1\nloader: {num_workers: 0}\npipeline: {persistent_workers: true}", "pipeline.persistent_workers"),
        ("format: 1\npipeline: {cache_ram_gb: .nan}", "cache_ram_gb"),
        ("format: 1\npipeline: {worker_kind: [a]}", "one of process, thread"),
        ("format: 1\noptions: {start_method: thread}", "options.start_method"),
        ("format: 1\nloader: [1]", "key: value"),
        ("format: 1\nloader: {num_workers: 1, num_workers: 2}", "given twice"),
        ("format: 1\nloader:\n\tnum_workers: 1", "line 3"),
        ("format: 1\nmachine: !!python/name:os.system", "invalid YAML"),
        ("format: 1\nmachine: {day: 2026-13-45}", "invalid YAML"),
        (b"format: 1 # \xe9", "UTF-8"),
        ("format: 1\nevidence: &a {a: *a}", "aliases"),
        ("format: 1\nevidence: " + "[" * 5000, "nested too deeply"),
        (BOMB, "aliases"),
        (CHAIN.replace("<", "[" * 20).replace(">", "]" * 20), "nested too deeply"),
        (CHAIN.replace("<", "{k: " * 9).replace(">", "}" * 9), "nested too deeply"),
        ("format: 1\nloader: {num_workers: 0x" + "f" * 6000 + "}", "far too long"),
        ("format: 0b" + "1" * 20_000, "far too long"),
        ("format: 1\nmachine: {a: !!int ''}", "invalid YAML"),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_an_error_that_names_the_file_and_the_cause(tmp_path, content, words):
    with pytest.raises(AutotuneError) as caught:
        load(tmp_path, content)
    assert words in str(caught.value)
    assert "prøfil" in str(caught.value)


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.sampled_from(["1e3", "no"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=40)
@given(st.dictionaries(st.text(max_size=4), plain, max_size=3))
def test_whatever_is_saved_loads_unchanged(tmp_path_factory, evidence):
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    Profile(evidence=evidence).save(path)
    assert load_profile(path) == Profile(evidence=evidence)


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks and modes")
def test_saving_keeps_the_mode_and_the_symlink_and_leaves_no_draft(tmp_path):
    (real := tmp_path / "real.yaml").touch(0o600)
    (link := tmp_path / "link.yaml").symlink_to(real)
    Profile(loader={"num_workers": 1}).save(link)
    assert load_profile(real).loader == {"num_workers": 1}
    assert (link.is_symlink(), real.stat().st_mode & 0o777, len(list(tmp_path.iterdir()))) == (True, 0o600, 2)


@pytest.mark.parametrize(("text", "size"), [("1.5GB", 1_500_000_000), ("512 MiB", 2**29), ("2g", 2 * 10**9)])
def test_a_gb_is_a_billion_bytes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["8", "-1GB", "0GB", "lots"])
def test_a_size_needs_a_positive_number_and_a_unit(text):
    with pytest.raises(AutotuneError, match="not a size"):
        parse_size(text)
