"""Finding where the user's source may change the dataset in a later epoch, which no trial lasts long enough to see."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from torch.utils.data import Sampler

from autotune.dataset.contents import Attributes, is_container, is_library, members, reach
from autotune.dataset.fetching import Fetching
from autotune.profiler.authors import Author, author_of

# Frameworks call these from loops of their own.
_HOOK = re.compile(r"epoch|^on_|_step$|^(before|after)_")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Scope(NamedTuple):
    """A function's body, or a module's without its functions."""

    file: str
    owner: str  # its class, if it is a method
    name: str  # empty for a module
    nodes: list[ast.AST]


def later_assignment(fetching: Fetching) -> str | None:
    """Return where code that runs again and again assigns to something that the dataset holds and its code names."""
    reached = [value for _, value in reach(fetching.roots, (Sampler,))]
    named = {name for one in reached if isinstance(one, CodeType) for name in one.co_names}
    holders = [one for one in reached if not is_container(one)]
    attributes = {name for one in holders for name in members(one) if name in named}
    variables = {name for one in reached if isinstance(one, Attributes) for name in members(one)}
    classes = {one.__name__ for one in reached if isinstance(one, type) and not is_library(one.__module__)}
    for scope, node in _recurring(list(_users_scopes()), classes):
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        target = node.value if isinstance(node, ast.Subscript) else node
        if isinstance(target, ast.Attribute):
            is_anothers = ast.unparse(target.value) == "self" and scope.owner not in classes
            is_the_datasets = target.attr in attributes and not is_anothers
        elif isinstance(target, ast.Name):
            is_the_datasets = target.id in variables and _is_global(target.id, scope, is_item=target is not node)
        else:
            continue
        if is_the_datasets:
            return f"{ast.unparse(target)} at {os.path.basename(scope.file)}:{target.lineno}"
    return None


def _is_global(name: str, scope: _Scope, *, is_item: bool) -> bool:
    is_declared = any(isinstance(one, ast.Global) and name in one.names for one in scope.nodes)
    return is_item or is_declared or not scope.name


def _recurring(scopes: list[_Scope], classes: set[str]) -> Iterator[tuple[_Scope, ast.AST]]:
    """Yield what lies in hooks and in loops that may train, and in all that those call."""
    scopes = [one for one in scopes if one.name not in ("__init__", "__post_init__", "__setstate__")]
    waiting = [(scope, node) for scope in scopes if scope.owner not in classes for node in _repeated_in(scope)]
    called: set[str] = set()
    for scope, node in waiting:
        yield scope, node
        if not isinstance(node, ast.Call):
            continue
        name = ast.unparse(node.func).rpartition(".")[2]
        if name not in called:
            called.add(name)
            waiting += [(callee, inner) for callee in scopes if callee.name == name for inner in callee.nodes]


def _repeated_in(scope: _Scope) -> list[ast.AST]:
    if _HOOK.search(scope.name):
        return scope.nodes
    loops = (one for one in scope.nodes if isinstance(one, ast.For | ast.While) and _may_train(one))
    return [node for loop in loops for node in ast.walk(loop)]


def _may_train(loop: ast.For | ast.While) -> bool:
    """A loop that only fills a table is set-up."""
    words = ast.unparse(loop).lower()
    return any(word in words for word in ("epoch", "step", "train", "backward", "fit(", "loader"))


def _users_files() -> list[str]:
    files = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
    return sorted(one for one in files if one.endswith(".py") and author_of(one) is Author.USER)


def _users_scopes() -> Iterator[_Scope]:
    for file in _users_files():
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # it has been edited since it was imported
            yield from _scopes_in(file, ast.parse(Path(file).read_bytes()), "", "")


def _scopes_in(file: str, tree: ast.AST, owner: str, name: str) -> Iterator[_Scope]:
    nodes = list(ast.iter_child_nodes(tree))
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            for method in (one for one in node.body if isinstance(one, _Function)):
                yield from _scopes_in(file, method, node.name, method.name)
        elif isinstance(node, _Function):
            yield from _scopes_in(file, node, owner, node.name)
        else:
            nodes += ast.iter_child_nodes(node)
    yield _Scope(file, owner, name, nodes)
