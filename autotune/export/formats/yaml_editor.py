"""Editing YAML in place."""

import json
import re
from collections.abc import Iterator
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.formats.splice import (
    SWITCH_WORDS,
    Changes,
    Entry,
    Splice,
    add_in_braces,
    given_twice,
    line_start,
    lines_after,
    nest,
    newline_of,
    spliced,
    switch_like,
)
from autotune.export.formats.yaml_tree import MERGE_KEY, Node, key_name, parse_tree
from autotune.export.keypath import KeyPath, is_same, show_path, value_at

_PROPERTIES = re.compile(r"(?:[&!]\S*(?:\s+|$))*")
_RESERVED_WORDS = ("null", *(word for words in SWITCH_WORDS for word in words))


def read(text: str) -> Any:
    return parse_tree(text).value


def edit(text: str, changes: Changes) -> str:
    # An alias needs no edit of its own if its anchor gets the same one, so anchors go first.
    first = _Editor(text, changes, overrides_aliases=False)
    edited = first.edited()
    if not first.skipped_an_alias:
        return edited
    return _Editor(edited, changes, overrides_aliases=True).edited()


class _Editor:
    """One pass over a text, which sets the values that it can reach."""

    def __init__(self, text: str, changes: Changes, *, overrides_aliases: bool) -> None:
        self.skipped_an_alias = False
        self._text = text
        self._root = parse_tree(text)
        self._changes = changes
        self._overrides_aliases = overrides_aliases
        self._replacements: dict[Node, Any] = {}
        self._additions: dict[Node, dict[str, Any]] = {}
        self._keys: dict[Node, Node] = {}  # of the values that were visited
        self._named: set[Node] = set()
        switches = (node for node in self._root.walk() if node.kind == "scalar" and isinstance(node.value, bool))
        self._capitalises = any(self._source(node) in ("True", "False") for node in [*switches][:1])

    def edited(self) -> str:
        for path, value in self._changes.items():
            self._place(path, value)
        splices = list(self._replace_scalars())
        # Where a section and its parent end on one line, the inner one's keys must come first.
        for node in sorted(self._additions, key=lambda node: (-node.start, node.end)):
            splices += self._add(node, self._additions[node])
        return spliced(self._text, splices)

    def _source(self, node: Node) -> str:
        return self._text[node.start : node.end]

    def _column(self, node: Node) -> int:
        return node.start - line_start(self._text, node.start)

    def _place(self, path: KeyPath, value: Any) -> None:
        node, rest = self._root, path
        while rest and (child := self._child(node, path[: len(path) - len(rest) + 1])):
            node, rest = child, rest[1:]
        self._named.add(node)
        if is_same(value_at(node.value, *rest), value):
            return
        if not rest:
            self._replacements[node] = value
        elif node.kind == "alias" and not self._overrides_aliases:
            self.skipped_an_alias = True
        elif isinstance(value_at(node.value, rest[0]), dict | list) or isinstance(node.value, list):
            if self._overrides_aliases:
                raise AutotuneError(
                    f"`{show_path(path)}` lies inside a section that is borrowed through an alias. "
                    "Write that section out, or name the anchor's own key with --key."
                )
            self.skipped_an_alias = True
        else:
            nest(self._additions.setdefault(node, {}), rest, value)

    def _child(self, node: Node, path: KeyPath) -> Node | None:
        if isinstance(path[-1], int) and node.kind == "sequence":
            return node.children[path[-1]]
        found = [(key, value) for key, value in node.pairs if key_name(self._text, key) == path[-1]]
        if len(found) > 1:
            raise given_twice(path)
        for key, value in found:
            self._keys[value] = key
            return value
        return None

    def _replace_scalars(self) -> Iterator[Splice]:
        following: set[Node] = set()
        for node, value in sorted(self._replacements.items(), key=lambda item: item[0].start):
            if node in following:
                continue
            spelling = self._spell(value, self._source(node.target or node))
            others = [alias for alias in node.aliases if alias not in self._replacements]
            if others:
                # Its other users keep the old value: the first of them takes over the anchor.
                yield Splice(others[0].start, others[0].end, self._source(node))
            elif node.anchor:
                spelling = f"&{node.anchor} {spelling}"
                following.update(alias for alias in node.aliases if is_same(self._replacements[alias], value))
            yield self._overwrite(node, spelling)

    def _overwrite(self, node: Node, spelling: str) -> Splice:
        if node.start == node.end and self._text[node.start - 1] != " ":
            spelling = f" {spelling}"
        return Splice(node.start, node.start + len(self._source(node).rstrip()), spelling)

    def _add(self, node: Node, tree: dict[str, Any]) -> list[Splice]:
        if node.kind == "mapping" and node.is_flow:
            return self._add_to_flow(node, tree)
        if node.kind == "mapping":
            return [self._add_to_block(node, tree)]
        pairs = self._flow_pairs(tree, "")
        if node.kind == "alias" and node.value is not None:
            pairs.insert(0, f"{MERGE_KEY}: {self._source(node)}")
        key = self._keys.get(node)
        in_flow = any(outer.is_flow and outer.start < node.start < outer.end for outer in self._root.walk())
        if key and node.start == node.end and not in_flow:
            indent = " " * (self._column(key) + self._indent_step())
            return [lines_after(self._text, node.end, self._block_lines(tree, indent, ""))]
        return [self._overwrite(node, f"{{{', '.join(pairs)}}}")]

    def _add_to_flow(self, node: Node, tree: dict[str, Any]) -> list[Splice]:
        entries = [Entry("", key.start, key.end, value.start, value.end) for key, value in node.pairs]
        last_key = self._source(node.pairs[-1][0]) if entries else ""
        opening = self._text.find("{", node.start)
        return add_in_braces(self._text, opening, entries, self._flow_pairs(tree, last_key))

    def _add_to_block(self, node: Node, tree: dict[str, Any]) -> Splice:
        first_key = node.children[0]
        indent = " " * self._column(first_key)
        # A line added below a block scalar could change that scalar's trailing newlines.
        usable = [(key, value) for key, value in node.pairs if not value.ends_in_block_scalar]
        if not usable:
            lines = [*self._block_lines(tree, indent, self._source(first_key)), indent]
            return Splice(first_key.start, first_key.start, newline_of(self._text).join(lines)[len(indent) :])
        key, value = ([pair for pair in usable if pair[1] in self._named] or usable)[-1]
        return lines_after(self._text, value.end, self._block_lines(tree, indent, self._source(key)))

    def _block_lines(self, tree: dict[str, Any], indent: str, sibling_key: str) -> Iterator[str]:
        for key, value in tree.items():
            name = _spell_key(key, sibling_key)
            if isinstance(value, dict):
                yield f"{indent}{name}:"
                yield from self._block_lines(value, indent + " " * self._indent_step(), sibling_key)
            else:
                yield f"{indent}{name}: {self._spell(value, '')}"

    def _flow_pairs(self, tree: dict[str, Any], sibling_key: str) -> list[str]:
        def spell(value: Any) -> str:
            if isinstance(value, dict):
                return f"{{{', '.join(self._flow_pairs(value, sibling_key))}}}"
            return self._spell(value, "")

        return [f"{_spell_key(key, sibling_key)}: {spell(value)}" for key, value in tree.items()]

    def _indent_step(self) -> int:
        for node in self._root.walk():
            for key, value in node.pairs:
                if value.kind == "mapping" and not value.is_flow:
                    return max(1, self._column(value.children[0]) - self._column(key))
        return 2

    def _spell(self, value: Any, old: str) -> str:
        """Return `value` in the manner of the text that it replaces."""
        old = _PROPERTIES.sub("", old, count=1)
        if isinstance(value, bool):
            if word := switch_like(old, value):
                return word
            if self._capitalises:
                return str(value)
        if isinstance(value, str) and old.startswith("'"):
            return "'" + value.replace("'", "''") + "'"
        return json.dumps(value, ensure_ascii=False)


def _spell_key(name: str, sibling: str) -> str:
    is_plain = re.fullmatch(r"[^\W\d][\w-]*", name) and name.lower() not in _RESERVED_WORDS
    if not is_plain or sibling.startswith('"'):
        return json.dumps(name, ensure_ascii=False)
    if sibling.startswith("'"):
        return f"'{name}'"
    return name
