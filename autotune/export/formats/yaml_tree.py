"""YAML as a tree that remembers where everything lies. No tag is constructed, so nothing in the file can run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from autotune.errors import AutotuneError
from autotune.profile.file import invalid_yaml

MERGE_KEY = "<<"
_CORE_TAG = "tag:yaml.org,2002:"
_MOST_DEPTH = 100
# With aliases expanded. A 5 MB file without aliases stays below it; a bomb does not.
_MOST_VALUES = 3_000_000
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is ten times as fast


@dataclass(frozen=True)
class Opaque:
    """A value that only the trainer can interpret."""

    tag: str
    text: str


@dataclass(frozen=True, eq=False)
class Node:
    """One YAML value, with its place in the text."""

    kind: Literal["scalar", "mapping", "sequence", "alias"]
    start: int  # its anchor and tag included
    end: int
    value: Any
    size: int = 1
    anchor: str | None = None
    is_flow: bool = False
    ends_in_block_scalar: bool = False
    children: list["Node"] = field(default_factory=list)  # of a mapping: key, value, key, value...
    target: "Node | None" = None
    aliases: list["Node"] = field(default_factory=list)

    @property
    def pairs(self) -> list[tuple["Node", "Node"]]:
        if self.kind != "mapping":
            return []
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse_tree(text: str) -> Node:
    try:
        return _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        raise invalid_yaml(error) from None
    except yaml.YAMLError:
        raise AutotuneError("invalid YAML: it holds a control character. Remove that.") from None


def key_name(text: str, key: Node) -> str:
    """Return a key as it is written, so that `on` and `1` are names like any other."""
    if isinstance(key.value, str):
        return key.value
    return text[key.start : key.end]


class _Builder:
    """Makes nodes of the parser's events."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._events = yaml.parse(text, _Parser)
        self._anchors: dict[str, Node] = {}
        self._scalars: Any = yaml.SafeLoader("")

    def document(self) -> Node:
        roots = [self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        if len(roots) > 1:
            raise AutotuneError("it holds several YAML documents. Keep only the training config, with no second `---`.")
        if not roots:
            return Node("scalar", 0, 0, None)
        return roots[0]

    def _node(self, event: Any, depth: int) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            if not (target := self._anchors.get(event.anchor or "")):
                line = self._text.count("\n", 0, start) + 1
                raise AutotuneError(f"invalid YAML on line {line}: `*{event.anchor}` has no anchor before it. Add one.")
            target.aliases.append(Node("alias", start, end, target.value, target.size, target=target))
            return target.aliases[-1]
        if isinstance(event, yaml.ScalarEvent):
            is_block = event.style in ("|", ">")
            node = Node("scalar", start, end, self._scalar(event), anchor=event.anchor, ends_in_block_scalar=is_block)
        else:
            node = self._collection(event, depth)
        if node.anchor:
            self._anchors[node.anchor] = node
        return node

    def _scalar(self, event: Any) -> Any:
        tag = event.tag or self._scalars.resolve(yaml.ScalarNode, event.value, event.implicit)
        kind = tag.removeprefix(_CORE_TAG)
        if kind in ("str", "merge"):
            return event.value
        if kind in ("null", "bool", "int", "float"):
            try:
                return getattr(self._scalars, f"construct_yaml_{kind}")(yaml.ScalarNode(tag, event.value))
            except (ValueError, LookupError):
                pass
        return Opaque(tag, event.value)

    def _collection(self, opening: Any, depth: int) -> Node:
        if depth > _MOST_DEPTH:
            raise RecursionError
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        size = 1 + sum(child.size for child in children)
        if size > _MOST_VALUES:
            raise AutotuneError("with its aliases expanded it is far too large for a config. Write the values out.")
        kind: Literal["mapping", "sequence"] = "sequence"
        value: Any = [child.value for child in children]
        if isinstance(opening, yaml.MappingStartEvent):
            kind, value = "mapping", self._mapping(children)
        is_flow = bool(opening.flow_style)
        closing: Any = event
        return Node(
            kind=kind,
            start=opening.start_mark.index,
            end=closing.end_mark.index if is_flow else children[-1].end,  # a block's own end lies past its comments
            value=value,
            size=size,
            anchor=opening.anchor,
            is_flow=is_flow,
            ends_in_block_scalar=not is_flow and children[-1].ends_in_block_scalar,
            children=children,
        )

    def _mapping(self, children: list[Node]) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in zip(children[::2], children[1::2], strict=True):
            sources = item.value if isinstance(item.value, list) else [item.value]
            if self._text[key.start : key.end] == MERGE_KEY and all(isinstance(one, dict) for one in sources):
                for source in reversed(sources):
                    inherited.update(source)
            else:
                own[key_name(self._text, key)] = item.value
        return {**inherited, **own}
