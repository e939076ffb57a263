"""A config's text with its meaning, and edits that are checked against that meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.formats import json_editor, toml_editor, yaml_editor
from autotune.export.formats.splice import Changes
from autotune.export.keypath import MISSING, differences, show_path, value_at, with_value

_EDITORS: dict[str, tuple[Callable[[str], Any], Callable[[str, Changes], str]]] = {
    "YAML": (yaml_editor.read, yaml_editor.edit),
    "JSON": (json_editor.read, json_editor.edit),
    "TOML": (toml_editor.read, toml_editor.edit),
}
_BY_HAND = "Make the change by hand: `autotune export PROFILE --for TRAINER` prints it."


@dataclass(frozen=True)
class Document:
    """A config's text, with the values that it parses to."""

    format: str
    text: str
    config: dict[str, Any]

    @classmethod
    def parse(cls, format: str, text: str) -> "Document":
        try:
            config = _EDITORS[format][0](text)
        except AutotuneError as error:
            if "\xa0" not in text:
                raise
            # Text copied from a web page brings these along, and no editor shows them.
            line = text.count("\n", 0, text.index("\xa0")) + 1
            raise AutotuneError(f"{error} Line {line} holds a non-breaking space; use a plain one.") from None
        if not isinstance(config, dict) or not config:
            raise AutotuneError("it holds no keys at the top level, so it is not a training config. Check the path.")
        return cls(format, text, config)

    def edited(self, changes: Changes) -> "Document":
        """Return the same document with these values set, or raise if anything else would differ."""
        if self.format == "TOML":
            changes = {path: MISSING if value is None else value for path, value in changes.items()}
        expected = self.config
        for path, value in changes.items():
            if value is not MISSING or value_at(expected, *path) is not MISSING:
                expected = with_value(expected, path, value)
        text = _EDITORS[self.format][1](self.text, changes)
        try:
            result = Document.parse(self.format, text)
        except AutotuneError:
            raise AutotuneError(f"its layout is one that autotune cannot edit safely. {_BY_HAND}") from None
        for path in differences(expected, result.config):
            cause = ""
            if "*" in text:
                cause = ", which shares a YAML anchor with it. Give that its own value"
            raise AutotuneError(f"the edit would also change `{show_path(path)}`{cause}. {_BY_HAND}")
        return result
