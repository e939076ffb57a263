import codecs
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.search.workloads.text_file import Passages, Records, inspect_text_file

ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]


def saved(name, content):
    Path(name).write_bytes(content)
    return inspect_text_file(Path(name))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(), max_size=5), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]))
def test_records_survive_any_encoding_line_end_and_blank_lines(texts, encoding, line_end):
    texts = ["first", *texts]
    lines = line_end.join(json.dumps({"id": "x", "text": text}, ensure_ascii=False) for text in texts)
    assert list(Records(saved("a.jsonl", encoding[0] + lines.encode(encoding[1])))) == texts


@pytest.mark.parametrize(("bom", "encoding"), ENCODINGS)
def test_passages_cover_a_text_file_once(bom, encoding):
    text = "One line.\r\n\r\nAnother, with no end"
    assert "".join(Passages(saved("a.txt", bom + text.encode(encoding)), 8)) == text


def test_bytes_that_are_not_utf8_are_dropped():
    assert list(Passages(saved("a.txt", "café au lait".encode("cp1252")), 99)) == ["caf au lait"]


@pytest.mark.parametrize(
    "record",
    [
        "Hi\nHo",
        {"prompt": "Hi", "completion": "Ho", "score": 3},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]},
    ],
)
def test_records_without_a_text_key_give_their_strings(record):
    assert list(Records(saved("a.jsonl", json.dumps(record).encode()))) == ["Hi\nHo"]


def test_a_torn_last_line_is_used_as_text_with_a_warning():
    records = Records(saved("a.jsonl", b'{"text": "a"}\n{"text": "b'))
    with pytest.warns(UserWarning, match="not JSON"):
        assert records[1] == '{"text": "b'


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", codecs.BOM_UTF8 + b"\r\n", "holds no text"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "is not text"),
        ("a.json", b'[{"text": "a"}]', "one JSON array"),
        ("a.jsonl", b"\n{'text': 'a'}", "line 2, is not JSON"),
        ("a.jsonl", b'{"input_ids": [1, 2]}', "hold no text"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(name, content, words):
    with pytest.raises(AutotuneError, match=words):
        saved(name, content)
