"""Operands nested in tuples, lists, dicts and records."""

from collections.abc import Callable
from typing import Any, ClassVar


class Composite:
    """A record whose fields named in `parts` hold operands."""

    parts: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()  # the parts that may be None
    variadic: ClassVar[tuple[str, ...]] = ()  # those that hold a tuple of operands
    records: ClassVar[dict[str, type]] = {}  # those that may hold a record other than a Quantized, and its class


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "", enters_records: bool = True) -> Any:
    """The same nest with `function(leaf, path)` for each leaf. None is no leaf, and dicts go in order of key."""
    if tree is None:
        return None
    if isinstance(tree, Composite) and enters_records:
        copy = object.__new__(type(tree))
        fields = {part: map_leaves(function, getattr(tree, part), f"{path}.{part}") for part in tree.parts}
        vars(copy).update(vars(tree), **fields)
        return copy
    if isinstance(tree, dict):
        items = {
            key: map_leaves(function, tree[key], f"{path}[{key!r}]", enters_records) for key in sorted(tree, key=repr)
        }
        return {key: items[key] for key in tree}
    if isinstance(tree, tuple | list):
        build = getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)
        return build(map_leaves(function, item, f"{path}[{place}]", enters_records) for place, item in enumerate(tree))
    return function(tree, path)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf, by its path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, where: found.setdefault(where, leaf), tree, path)
    return found


def refill(tree: Any, items: Any) -> Any:
    """The same nest around other leaves."""
    supply = iter(items)
    return map_leaves(lambda *_: next(supply), tree)


def outline(tree: Any) -> str:
    """How it is nested, as text. A list and a tuple of the same items read the same."""
    if isinstance(tree, Composite):
        fields = (f"{name}={outline(item) if name in tree.parts else item}" for name, item in vars(tree).items())
        return f"{type(tree).__name__}({', '.join(fields)})"
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {outline(tree[key])}" for key in sorted(tree, key=repr)) + "}"
    if isinstance(tree, tuple | list):
        return f"[{', '.join(map(outline, tree))}]"
    return "None" if tree is None else "array"
