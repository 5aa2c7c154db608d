"""Operands nested in tuples, lists, dicts and `Composite`s."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar


class Composite:
    """An object, such as an op or a `Quantized`, whose fields named in `parts` hold operands."""

    parts: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()  # the parts that may be None
    variadic: ClassVar[tuple[str, ...]] = ()  # those that hold a tuple of operands
    composites: ClassVar[dict[str, type]] = {}  # those that may hold a Composite other than a Quantized, and its class


def _keys(nest: dict[Any, Any] | Sequence[Any]) -> Sequence[Any]:
    return sorted(nest, key=repr) if isinstance(nest, dict) else range(len(nest))


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "", in_composites: bool = True) -> Any:
    """The same nest with `function(leaf, path)` for each leaf. None is no leaf, and dicts go in order of key."""
    if tree is None:
        return None
    if isinstance(tree, Composite) and in_composites:
        copy = object.__new__(type(tree))
        fields = {part: map_leaves(function, getattr(tree, part), f"{path}.{part}") for part in tree.parts}
        vars(copy).update(vars(tree), **fields)
        return copy
    if isinstance(tree, dict):
        items = {key: map_leaves(function, tree[key], f"{path}[{key!r}]", in_composites) for key in _keys(tree)}
        return {key: items[key] for key in tree}
    if isinstance(tree, tuple | list):
        build = getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)
        return build(map_leaves(function, item, f"{path}[{place}]", in_composites) for place, item in enumerate(tree))
    return function(tree, path)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf, by its path."""
    found: dict[str, Any] = {}
    _collect(tree, path, found)
    return found


def _collect(tree: Any, path: str, found: dict[str, Any]) -> None:
    """In the order of `map_leaves`, without its copies: every pass asks this of every op."""
    if isinstance(tree, Composite):
        for part in tree.parts:
            if (item := getattr(tree, part)) is not None:
                _collect(item, f"{path}.{part}", found)
    elif isinstance(tree, dict | tuple | list):
        for key in _keys(tree):
            _collect(tree[key], f"{path}[{key!r}]", found)
    elif tree is not None:
        found[path] = tree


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
        return "{" + ", ".join(f"{key!r}: {outline(tree[key])}" for key in _keys(tree)) + "}"
    if isinstance(tree, tuple | list):
        return f"[{', '.join(map(outline, tree))}]"
    return "None" if tree is None else "array"


def flattener(model: Any, take: Callable[[Any], Callable[[Any], Any] | None]) -> Callable[[Any, list[Any]], bool]:
    """A quick `leaves` for nests like `model`: it appends them to a list, and says whether the nest was alike.

    `take` gives, for each of the model's leaves, what to pass the leaf in its place through, if anything.
    """
    if model is None:
        return lambda nest, _: nest is None
    kind = type(model)
    if not isinstance(model, Composite | dict | tuple | list):
        convert = take(model)

        def leaf(item: Any, found: list[Any]) -> bool:
            found.append(convert(item) if convert else item)
            return True

        return leaf
    is_composite = isinstance(model, Composite)
    items: Any = vars(model) if is_composite else model
    keys = model.parts if isinstance(model, Composite) else _keys(model)
    steps = [(key, flattener(items[key], take)) for key in keys]
    settings = [(key, items[key]) for key in items if key not in keys] if is_composite else []

    def nested(nest: Any, found: list[Any]) -> bool:
        if type(nest) is not kind or (isinstance(nest, dict) and nest.keys() != items.keys()):
            return False
        given = vars(nest) if is_composite else nest
        if len(given) != len(items):
            return False
        for key, step in steps:
            if not step(given[key], found):
                return False
        return all(given[key] == value for key, value in settings) if settings else True

    return nested
