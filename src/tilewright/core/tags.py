"""oneDNN's format tags: "acdb", "aBcd16b", and named forms such as "nhwc"."""

import re
from string import ascii_lowercase as LETTERS

from tilewright.core.errors import invalid

Order = tuple[int, ...]  # axes, outermost first
Blocks = tuple[tuple[int, int], ...]  # (axis, size), outermost first

# Each family's letters in logical order: data, weights, then the RNN tensors.
_FAMILIES = ("x", "ncdhw", "goidhw", "tnc", "ldnc", "ldigo")


def parse_tag(tag: str, rank: int) -> tuple[Order, Blocks]:
    if match := re.fullmatch(r"([a-zA-Z]*)((?:[1-9]\d{0,5}[a-z])*)", tag):
        outer = match[1].lower()
        blocks = re.findall(r"(\d+)([a-z])", match[2])
        capitals = {letter.lower() for letter in match[1] if letter.isupper()}
        for family in (LETTERS[:rank], *_FAMILIES):
            logical = [letter for letter in family if letter in outer]
            if len(logical) == len(outer) == rank and capitals == {letter for _, letter in blocks}:
                return tuple(map(logical.index, outer)), tuple((logical.index(a), int(size)) for size, a in blocks)
    raise invalid("Desc: layout", f'"any" or a format tag of {rank} axes, such as "{LETTERS[:rank]}"', tag)


def format_tag(order: Order, blocks: Blocks) -> str:
    blocked = {axis for axis, _ in blocks}
    outer = "".join(LETTERS[axis].upper() if axis in blocked else LETTERS[axis] for axis in order)
    return outer + "".join(f"{size}{LETTERS[axis]}" for axis, size in blocks)
