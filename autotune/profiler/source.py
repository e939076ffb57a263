"""What the user's source says of a site: whose native code it calls, and which keys it takes from the result."""

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from typing import Any

from autotune.profiler.work import Site

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# As from a frame to its decoder, its container and the module that opened that.
_MOST_HOPS = 6


class Source:
    """One file. It is only parsed, so asking runs none of the user's code and holds none of their objects."""

    def __init__(self, text: str) -> None:
        self._tree = _parsed(text)
        self._nodes = list(ast.walk(self._tree))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._imports = dict(_imports(self._nodes))
        self._bound_in = functools.cache(_bound_in)

    def callee(self, site: Site) -> str:
        """Return the call with the calls that led to it, such as `cv2.VideoCapture.read`, or nothing."""
        node = self._node_at(site, ast.Call) or self._loop_at(site)
        if node is None:
            return ""
        return self._origin(node, _MOST_HOPS)

    def is_given_a_list(self, site: Site) -> bool:
        """Return whether the source shows that the call's first argument is one."""
        call = self._node_at(site, ast.Call)
        if not (isinstance(call, ast.Call) and call.args):
            return False
        values = [given := call.args[0]]
        if isinstance(given, ast.Name):
            bound = self._bound_in(self._scope_of(call)).get(given.id, [])
            values = [one for one in bound if one.lineno < call.lineno]
        return bool(values) and all(map(_makes_a_list, values))

    def names_near(self, site: Site) -> set[str]:
        """Return the attributes that the site's function uses."""
        functions = (one for one in self._nodes if isinstance(one, _FUNCTIONS))
        around = (one for one in functions if one.lineno <= site.line <= (one.end_lineno or 0))
        return {node.attr for one in around for node in ast.walk(one) if isinstance(node, ast.Attribute)}

    def keys_taken(self, site: Site) -> set[str] | None:
        """Return the keys that are taken from a subscript's result, or None if it has any other use."""
        node = self._node_at(site, ast.Subscript)
        if node is None:
            return None
        uses: list[ast.AST] = [node]
        parent = self._parents[node]
        if isinstance(parent, ast.Assign) and [type(one) for one in parent.targets] == [ast.Name]:
            name = ast.unparse(parent.targets[0])
            names = (one for one in ast.walk(self._scope_of(node)) if isinstance(one, ast.Name))
            uses = [one for one in names if one.id == name and isinstance(one.ctx, ast.Load)]
        keys = [_constant_key(self._parents[use]) for use in uses]
        if not keys or None in keys:
            return None
        return set(filter(None, keys))

    def _node_at(self, site: Site, kind: type[ast.expr]) -> ast.expr | None:
        nodes = [one for one in self._nodes if isinstance(one, kind)]
        if site.end:
            nodes = [one for one in nodes if (one.end_lineno, one.end_col_offset) == site.end]
        else:
            nodes = [one for one in nodes if one.lineno == site.line and not _constant_key(one)]
        if len(nodes) != 1:
            return None
        return nodes[0]

    def _loop_at(self, site: Site) -> ast.expr | None:
        """Return what a loop iterates over, if it is asking that for an item."""
        for node in self._nodes:
            if isinstance(node, ast.For) and node.lineno == site.line:
                return node.iter
            if isinstance(node, ast.ListComp) and (node.end_lineno, node.end_col_offset) == site.end:
                return node.generators[-1].iter
        return None

    def _scope_of(self, node: ast.AST) -> ast.AST:
        while node in self._parents and not isinstance(node, _FUNCTIONS):
            node = self._parents[node]
        return node

    def _origin(self, node: ast.expr, hops: int) -> str:
        if isinstance(node, ast.Call):
            return self._origin(node.func, hops)
        if isinstance(node, ast.Subscript):
            return self._origin(node.value, hops)
        if hops and (value := self._value_of(node)):
            return self._origin(value, hops - 1)
        if isinstance(node, ast.Attribute) and (owner := self._origin(node.value, hops)):
            return f"{owner}.{node.attr}"
        if isinstance(node, ast.Name):
            return self._imports.get(node.id, "")
        return ""

    def _value_of(self, node: ast.expr) -> ast.expr | None:
        """Return what a variable is assigned in its function, or an attribute in the file, if that is one thing."""
        scope, name = self._scope_of(node), ast.unparse(node)
        if isinstance(node, ast.Attribute):
            scope = self._tree
        values = self._bound_in(scope).get(name, [])
        if len({ast.dump(getattr(one, "func", one)) for one in values}) != 1:
            return None
        return values[0]


@functools.cache
def source_of(file: str) -> Source:
    try:
        return Source("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return Source("")


def _parsed(text: str) -> ast.Module:
    """Python has shown its warnings already. After `catch_warnings`, the job would repeat those that show once."""
    filters: Any = warnings.filters
    filters.insert(0, quiet := ("ignore", None, Warning, re.compile("<parsed>"), 0))
    try:
        return ast.parse(text, "<parsed>")
    finally:
        filters.remove(quiet)


def _makes_a_list(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in ("list", "tolist")
    return isinstance(node, ast.List | ast.ListComp)


def _constant_key(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and type(node.slice.value) is str:
        return node.slice.value
    return None


def _bound_in(scope: ast.AST) -> dict[str, list[ast.expr]]:
    """Return the values of each target, other than constants such as None."""
    bound: dict[str, list[ast.expr]] = {}
    for target, value in _bindings(scope):
        choices = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
        bound.setdefault(ast.unparse(target), []).extend(one for one in choices if not isinstance(one, ast.Constant))
    return bound


def _bindings(scope: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(scope):
        if isinstance(node, ast.For | ast.comprehension):  # an item goes by where it comes from
            yield node.target, ast.copy_location(ast.Subscript(node.iter, ast.Constant(0)), node.iter)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            yield node.optional_vars, node.context_expr
        elif isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                yield from zip(target.elts, value.elts, strict=False)
            else:
                yield target, value


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((one.asname or one.name, f"{node.module}.{one.name}") for one in node.names)
        elif isinstance(node, ast.Import):
            for one in node.names:
                package = one.name.partition(".")[0]
                yield (one.asname, one.name) if one.asname else (package, package)
