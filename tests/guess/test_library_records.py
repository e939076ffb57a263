"""Objects of common libraries that a dataset keeps in memory, and that the loop or loading edits in place."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

from autotune import wrap
from autotune.guess.state.fingerprint import fingerprint
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading


def set_cell(table):
    table.loc[1, "label"] = 7


def set_column(table):
    table["label"] = [0, 7]


def set_item(series):
    series.iloc[1] = 7


def set_tag(table):
    table["tags"][1].append(7)


def table():
    return pd.DataFrame({"name": ["a", "b"], "label": [0, 0], "tags": [[0], [0]]})


def set_name(table):
    table.loc[len(table) - 2, "name"] = "z"


def set_kind(table):
    table.loc[1, "kind"] = "z"


def categories():
    return pd.DataFrame({"kind": pd.Categorical(["a", "a"], ["a", "z"]), "count": pd.array([1, None], "Int64")})


def paletted():
    image = Image.new("P", (4, 4))
    image.putpalette([0, 0, 0])
    image.load()
    return image


def set_mask(array):
    array[1] = np.ma.masked


def set_field(row):
    row["label"] = 7


def scaled():
    tensor = torch.zeros(2)
    tensor.scale = 0
    return tensor


def set_object(array):
    array[1] = [7]


# How to make one, read it and edit it.
KINDS = {
    "pixel": (lambda: Image.new("L", (8, 8)), lambda one: one.getpixel((3, 3)), lambda one: one.putpixel((3, 3), 7)),
    "paste": (
        lambda: Image.new("RGB", (8, 8)),
        lambda one: int(np.array(one).max()),
        lambda one: one.paste(7, (0, 0, 2, 2)),
    ),
    "cell": (table, lambda one: int(one["label"].sum()), set_cell),
    "column": (table, lambda one: int(one.iloc[1]["label"]), set_column),
    "list in a cell": (table, lambda one: one["tags"][1][-1], set_tag),
    "text": (table, lambda one: 7 * ("z" in set(one["name"])), set_name),
    "category": (categories, lambda one: 7 * (one["kind"][1] == "z"), set_kind),
    "object array": (lambda: np.array([None, [0]], object), lambda one: one[1][0], set_object),
    "attrs": (table, lambda one: one.attrs.get("scale", 0), lambda one: one.attrs.update(scale=7)),
    "palette": (
        paletted,
        lambda one: one.convert("RGB").getpixel((0, 0))[0],
        lambda one: one.putpalette([7, 7, 7]),
    ),
    "mask": (lambda: np.ma.array([0, 0], fill_value=7), lambda one: int(one.filled()[1]), set_mask),
    "fill value": (
        lambda: np.ma.array([0, 0], mask=True, fill_value=0),
        lambda one: int(one.filled()[1]),
        lambda one: one.set_fill_value(7),
    ),
    "tensor's attribute": (scaled, lambda one: one.scale, lambda one: setattr(one, "scale", 7)),
    "structured row": (lambda: np.zeros(2, [("label", int)])[1], lambda one: int(one["label"]), set_field),
    "XML": (
        lambda: ElementTree.fromstring("<a><b label='0'/></a>"),
        lambda one: int(one.find("b").get("label")),
        lambda one: one[0].set("label", "7"),
    ),
    "series": (lambda: pd.Series([0, 0]), lambda one: int(one.loc[1]), set_item),
}


def many(make, size):
    """Only the first 40 are read, so the others may be one object."""
    return [make() for _ in range(40)] + (size - 40) * [make()]


@pytest.mark.parametrize("size", [40, 9000])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loops_edit_is_in_the_next_batch_that_reads_it(kind, size):
    make, read, edit = KINDS[kind]
    dataset, seen = Reading(lambda own, index: read(own.held[index]), held=many(make, size)), []
    with forced(workers(2)) as outcome:
        for index, label in enumerate(wrap(DataLoader(dataset, None))):
            seen.append(label)
            if index == 19:
                edit(dataset.held[20])
    assert seen == [7 * (index == 20) for index in range(40)]
    assert outcome.guessed > 30


@pytest.mark.parametrize("size", [40, 9000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_late_edit_by_loading_is_not_lost(kind, size):
    make, read, edit = KINDS[kind]

    def load(own, index):
        if index == 25:
            edit(own.held[index])
        return index

    dataset = Reading(load, held=many(make, size))
    with forced(workers(2)):
        assert list(wrap(DataLoader(dataset, None))) == list(range(40))
    assert [index for index in range(40) if read(dataset.held[index])] == [25]


def test_one_edited_text_in_a_long_table_is_seen_and_reading_it_is_no_edit():
    long = pd.DataFrame({"name": ["a"] * 400_001, "label": 0})
    before = fingerprint(long)
    assert (long.iloc[5]["name"], len(long.to_numpy()), fingerprint(long)) == ("a", len(long), before)
    set_name(long)
    assert fingerprint(long) != before


def test_images_whose_palettes_pillow_applies_on_first_use_are_loaded_ahead():
    images = [Image.new("P", (4, 4)) for _ in range(1500)]
    for image in images:
        image.putpalette([1, 2, 3])
    dataset = Reading(lambda own, index: own.held[index].convert("RGB").getpixel((0, 0))[1], held=images)
    with forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(dataset, None))) == 40 * [2]
    assert outcome.guessed > 30


@pytest.mark.parametrize("columns", [["notes"], ["first", "notes"]], ids=len)
def test_an_edit_of_an_object_far_down_a_long_table_is_read(columns):
    long = pd.DataFrame({name: [{"weight": 0} for _ in range(6000)] for name in columns})
    dataset, seen = Reading(lambda own, index: own.long.iloc[index]["notes"]["weight"], length=6000, long=long), []
    with forced(workers(2)) as outcome:
        for index, weight in enumerate(wrap(DataLoader(Subset(dataset, list(range(4000, 4040))), None))):
            seen.append(weight)
            if index == 19:
                long["notes"][4020]["weight"] = 7
    assert seen == [7 * (index == 20) for index in range(40)]
    assert outcome.guessed > 30


@pytest.mark.parametrize("count", [1, 2])
def test_objects_that_loading_puts_into_an_array_are_the_trainers_too(count):
    def read(own, index):
        own.memo[index] = [index] * 50
        return index

    dataset = Reading(read, memo=np.empty(40, object))
    with forced(workers(count)):
        assert list(wrap(DataLoader(dataset, None))) == list(range(40))
    assert list(dataset.memo) == [[index] * 50 for index in range(40)]


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="it came with NumPy 2")
@pytest.mark.parametrize("size", [40, 9000])
def test_a_long_text_that_numpy_rewrites_where_it_lies_is_read(size):
    texts = np.array(size * [40 * "a"], np.dtypes.StringDType())
    dataset, seen = Reading(lambda own, index: own.texts[index][0], texts=texts), []
    with forced(workers(2)) as outcome:
        for index, letter in enumerate(wrap(DataLoader(dataset, None))):
            seen.append(letter)
            if index == 19:
                texts[20] = 40 * "b"
    assert "".join(seen) == 20 * "a" + "b" + 19 * "a"
    assert outcome.guessed > 30


@pytest.mark.parametrize(
    "edit", [lambda one: one.add_tokens(["new"]), lambda one: one.enable_truncation(1)], ids=["token", "truncation"]
)
def test_a_tokenizer_that_loading_sets_up_anew_late_is_the_trainers(edit):
    tokenizers = pytest.importorskip("tokenizers")

    def run(tune):
        def read(own, index):
            if index == 25:
                edit(own.tokenizer)
            return own.tokenizer.encode("old new").ids

        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "old": 1}, "?"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return list(tune(DataLoader(Reading(read, tokenizer=tokenizer), None))), tokenizer.to_str()

    with forced(workers(2)) as outcome:
        assert run(wrap) == run(iter)
    assert outcome.guessed > 30


def test_a_class_that_only_has_the_name_of_pillows_pixels_is_watched_like_any_other():
    record = type("ImagingCore", (), {})()
    record.label = 0
    dataset, seen = Reading(lambda own, index: own.record.label, record=record), []
    with forced(workers(2)):
        for index, label in enumerate(wrap(DataLoader(dataset, None))):
            seen.append(label)
            if index == 19:
                record.label = 7
    assert seen == 20 * [0] + 20 * [7]
