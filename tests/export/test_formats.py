"""The editors, on generated documents and on the corners of each format."""

import contextlib
import copy
import json
import random
import re

import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.export.formats.document import Document
from autotune.export.keypath import parse_path, show_path

KEYS = st.sampled_from(["a", "b", "data", "num_workers", "x-y", "größe", "two words", "a.b", "on", "7"])
TEXTS = st.sampled_from(["", "plain", "1e-4", "a # b", "k: v", "{[,", "it's", 'say "x"', "設定🙂", "one\ntwo\n", "\\"])
SCALARS = st.integers(-3, 99) | st.booleans() | st.sampled_from([0.5, 1e-7]) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=8
)
TREES = st.dictionaries(KEYS, VALUES, min_size=1, max_size=4)


def write_yaml(tree, style):
    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag, value):
            quotes = style.choice([None, None, "'", '"']) if tag.endswith("str") else None
            return super().represent_scalar(tag, value, "|" if "\n" in value else quotes)

    text = yaml.dump(
        tree,
        Dumper=Dumper,
        default_flow_style=style.choice([True, False, False, None]),
        indent=style.choice([2, 3, 4]),
        width=style.choice([30, 200]),
        explicit_start=style.random() < 0.3,
        allow_unicode=True,
        sort_keys=False,
    )
    commented = re.sub(r"(?m)(?<=[\d\]},])$", lambda _: style.choice(["", "  # a: {1"]), text)
    with contextlib.suppress(yaml.YAMLError):  # the comment may have landed inside a folded string
        text = commented if yaml.safe_load(commented) == tree else text
    return "# top\n" + text


def write_json(tree, style):
    separators = style.choice([(",", ":"), (", ", ": "), (",", " : ")])
    return json.dumps(tree, indent=style.choice([None, 2, 4, "\t"]), separators=separators, ensure_ascii=False) + "\n"


def write_toml(tree, style, path=()):
    def name(*keys):
        return ".".join(key if re.fullmatch(r"[a-z_-]+", key) else json.dumps(key) for key in keys)

    def inline(value):
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{name(key)} = {inline(item)}" for key, item in value.items()) + " }"
        if isinstance(value, list):
            return "[" + ", ".join(map(inline, value)) + "]"
        return json.dumps(value, ensure_ascii=False)

    pairs, tables, indent = "", "", style.choice(["", "  "])
    for key, value in tree.items():
        form, ending = style.choice(["header", "header", "dotted", "inline"]), style.choice(["\n", "  # [a] = 1\n\n"])
        is_table_array = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        if form == "header" and isinstance(value, dict):
            tables += f"[{name(*path, key)}]{ending}" + write_toml(value, style, (*path, key))
        elif form == "header" and is_table_array:
            tables += "".join(f"[[{name(*path, key)}]]\n" + write_toml(item, style, (*path, key)) for item in value)
        elif form == "dotted" and isinstance(value, dict) and value:
            pairs += "".join(f"{indent}{name(key, inner)} = {inline(item)}{ending}" for inner, item in value.items())
        else:
            pairs += f"{indent}{name(key)} = {inline(value)}{ending}"
    return pairs + tables


FORMATS = {
    "YAML": (write_yaml, yaml.safe_load),
    "JSON": (write_json, json.loads),
    "TOML": (write_toml, lambda text: tomlkit.parse(text).unwrap()),
}


def places_in(value, path=()):
    """Every existing value, and a new key and a new section in every mapping."""
    if isinstance(value, dict):
        yield from ((*path, "new"), (*path, "section", "new"))
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_in(item, (*path, step))
    else:
        yield path


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=150)
@given(tree=TREES, seed=st.integers(0, 2**16), data=st.data())
def test_only_the_named_keys_ever_change(format, tree, seed, data):
    write, read = FORMATS[format]
    style, tree = random.Random(seed), json.loads(json.dumps(tree))
    newline = style.choice(["\n", "\r\n"])
    text = write(tree, style).replace("\n", newline)
    new_values = st.integers(100, 200) | st.booleans() | st.just("4")
    changes = data.draw(st.dictionaries(st.sampled_from([*places_in(tree)]), new_values, min_size=1, max_size=4))
    expected = copy.deepcopy(read(text))
    for path, value in changes.items():
        holder = expected
        for step in path[:-1]:
            holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder[step]
        holder[path[-1]] = value

    edited = Document.parse(format, text).edited(changes)

    assert json.dumps(read(edited.text), sort_keys=True) == json.dumps(expected, sort_keys=True)
    assert edited.edited(changes).text == edited.text
    assert not re.search(r"[\r\n]", edited.text.replace(newline, ""))
    assert all(edited.text.count(comment) == text.count(comment) for comment in ("# a: {1", "# [a] = 1", "# top"))
    if all(path[-1] == "new" for path in changes):
        remaining = iter(edited.text)
        assert all(character in remaining for character in text), "adding keys must keep every character"


@given(st.tuples(KEYS, st.lists(KEYS | st.integers(0, 20), max_size=4)))
def test_a_shown_path_reads_back(parts):
    path = (parts[0], *parts[1])
    assert parse_path(show_path(path)) == path


@pytest.mark.parametrize(
    ("format", "before", "paths", "after"),
    [
        ("YAML", "w: &n 1 # c\n", "w", "w: &n 6 # c\n"),
        ("YAML", "n: &n 1\nw: *n\n", "w", "n: &n 1\nw: 6\n"),
        ("YAML", "v: &n 1\nw: *n\n", "v w", "v: &n 6\nw: *n\n"),
        ("YAML", "w: &n 1\nbatch: *n\nc: *n\n", "w", "w: 6\nbatch: &n 1\nc: *n\n"),
        ("YAML", "a: &a {w: 1}\nb:\n  <<: *a\n", "b.w", "a: &a {w: 1}\nb:\n  <<: *a\n  w: 6\n"),
        ("YAML", "a: &a {w: 1}\nb: *a\n", "b.w", "a: &a {w: 1}\nb: {<<: *a, w: 6}\n"),
        ("YAML", "a: &a {x: 1}\nb: *a\n", "a.w b.w", "a: &a {x: 1, w: 6}\nb: *a\n"),
        ("YAML", "a: # c\nb: 1\n", "a.w", "a: # c\n  w: 6\nb: 1\n"),
        ("YAML", "b: 1\na:\n", "a.w w", "b: 1\na:\n  w: 6\nw: 6\n"),
        ("YAML", "a: ~\n", "a.w", "a: {w: 6}\n"),
        ("YAML", "a:\n- t: |+\n    x\n\n", "a[0].w", "a:\n- w: 6\n  t: |+\n    x\n\n"),
        ("YAML", "a: {\n  b: 1  # c\n}\n", "a.w", "a: {\n  b: 1,  # c\n  w: 6\n}\n"),
        ("YAML", "a: .nan\rb: 2024-13-45\r", "w", "a: .nan\rb: 2024-13-45\rw: 6\r"),
        ("JSON", '{"a": null, "b": NaN}', "a.w", '{"a": {"w": 6}, "b": NaN}'),
        ("JSON", '{\n\t"a": 1\n}', "b.w", '{\n\t"a": 1,\n\t"b": {\n\t\t"w": 6\n\t}\n}'),
        ("TOML", 't = """\nw = 1\n"""\nw = 1\n', "w", 't = """\nw = 1\n"""\nw = 6\n'),
        ("TOML", "d = 2024-01-01 10:00:00\na.b = 1\n", "a.w", "d = 2024-01-01 10:00:00\na.b = 1\na.w = 6\n"),
        ("TOML", "[a.b]\nx = [\n 1, # ]\n]\n", "w", "w = 6\n[a.b]\nx = [\n 1, # ]\n]\n"),
    ],
)
def test_the_corners_of_each_format_survive(format, before, paths, after):
    assert Document.parse(format, before).edited({parse_path(path): 6 for path in paths.split()}).text == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[a]\r\np = 2\r\nw = 0\r\n", "[a]\r\nw = 0\r\n"),
        ("[a]\np = 2 # why\n", "[a]\n# why\n"),
        ("a = { p = 2, w = 0 }\n", "a = { w = 0 }\n"),
        ("a = { w = 0, p = 2 }\n", "a = { w = 0 }\n"),
        ("b = 1\n", "b = 1\n"),
    ],
)
def test_toml_has_no_null_so_the_key_is_removed(before, after):
    assert Document.parse("TOML", before).edited({("a", "p"): None}).text == after
