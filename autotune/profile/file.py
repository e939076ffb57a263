"""Profiles as YAML files."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import AutotuneError
from autotune.files import read_small_file, write_atomically
from autotune.profile.migration import migrate
from autotune.profile.model import Profile
from autotune.profile.validation import SECTIONS, check_document

_MOST_MEGABYTES = 1
# A searched profile has under a thousand values, nested four deep.
_MOST_VALUES = 50_000
_MOST_DEPTH = 32
_CHARACTERS_A_VALUE = 64  # a long text counts as several
_MOST_DIGITS = 400  # beyond any float, and short of what Python refuses to print
_TOO_DEEP = "it is nested too deeply for a profile. Check the path."
_IF_MISSING = "Check the path, or make a profile with `autotune search`."
_HEADER = "# Written by autotune. `autotune show FILE` explains it.\n"


def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Read a profile, or raise AutotuneError saying what is wrong with it."""
    if not isinstance(path, str | os.PathLike):
        raise AutotuneError(f"Expected a profile or the path of one, not {type(path).__name__}.")
    try:
        document = _parse(
            read_small_file(Path(path).expanduser(), "a profile", _MOST_MEGABYTES, if_missing=_IF_MISSING)
        )
        check_document(document)
    except AutotuneError as error:
        raise AutotuneError(f"{os.fspath(path)}: {error}") from None
    migrate(document)
    return Profile(**{name: document[name] for name in SECTIONS if document.get(name) is not None})


def save_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    write_atomically(Path(path).expanduser(), profile_text(profile).encode())


def profile_text(profile: Profile, *, width: int = 200) -> str:
    return _HEADER + yaml.dump(profile.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)


def invalid_yaml(error: yaml.MarkedYAMLError) -> AutotuneError:
    """Return the error for a file whose YAML does not parse."""
    where = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
    return AutotuneError(f"invalid YAML{where}: {error.problem}. Correct it; indent with spaces.")


def _parse(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError:
        raise AutotuneError("it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise invalid_yaml(error) from None
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:  # a bad date or tagged value
        raise AutotuneError(f"invalid YAML value ({error}). Put it in quotes.") from None


class _Loader(yaml.SafeLoader):
    """Counts values and depth as if aliases were expanded, so that a bomb is refused before it is built."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._values = 0
        self._depth = 0
        self._sizes: dict[int, int] = {}
        self._heights: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, values_before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise AutotuneError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            # A node without a size is still open: the alias is inside its own anchor.
            self._values += self._sizes.get(id(node), _MOST_VALUES)
        else:
            self._count(node, values_before)
            _refuse_repeated_keys(node)
        if self._values > _MOST_VALUES:
            raise AutotuneError("with its aliases expanded it is far too large for a profile. Write the values out.")
        return node

    def _count(self, node: Any, values_before: int) -> None:
        self._values += 1
        if isinstance(node, yaml.ScalarNode):
            self._values += len(node.value) // _CHARACTERS_A_VALUE
        self._sizes[id(node)] = self._values - values_before
        self._heights[id(node)] = 1 + max((self._heights.get(id(part), 0) for part in _parts(node)), default=0)
        if self._heights[id(node)] > _MOST_DEPTH:
            raise AutotuneError(_TOO_DEEP)
        if node.tag == "tag:yaml.org,2002:int" and len(node.value) > _MOST_DIGITS:
            raise AutotuneError(f"the number on line {node.start_mark.line + 1} is far too long. Correct it.")


# PyYAML alone reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parts(node: Any) -> list[Any]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return []


def _refuse_repeated_keys(node: Any) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise AutotuneError(f"`{key.value}` is given twice (line {key.start_mark.line + 1}). Remove one.")
            seen.add(key.value)


class _Dumper(yaml.SafeDumper):
    """Writes block style, with one line for each row of a table."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Unescaped, Unicode's own line breaks would be folded into spaces.
        if not value.isprintable():
            style = '"'
        return super().represent_scalar(tag, value, style)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        node = super().represent_sequence(tag, sequence, flow_style)
        for item in node.value:
            if isinstance(item, yaml.MappingNode) and "cause" not in (key.value for key, _ in item.value):
                item.flow_style = True
        return node
