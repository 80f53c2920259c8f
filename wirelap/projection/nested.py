"""Going through nested lists and tuples, such as the arguments and results of an operator."""

from collections.abc import Callable
from typing import Any


def tree_leaves(tree: Any) -> list[Any]:
    """The items of nested lists, tuples and dicts."""
    if not isinstance(tree, list | tuple | dict):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in tree_leaves(branch)]


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the corresponding items of nested lists and tuples."""
    if not isinstance(trees[0], list | tuple):
        return function(*trees)
    items = [tree_map(function, *branches) for branches in zip(*trees, strict=True)]
    return items if isinstance(trees[0], list) else tuple(items)


def tree_map_only(kind: type, function: Callable[..., Any], tree: Any) -> Any:
    return tree_map(lambda item: function(item) if isinstance(item, kind) else item, tree)
