"""The errors that users catch."""

import reprlib


class Error(Exception):
    """The base of every error that tilewright raises. Its text is one printable line, whatever names it quotes."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InvalidArgument(Error, ValueError):
    """An argument is wrong. The text names the operation, the argument, what was expected and what came."""


class Unsupported(Error, NotImplementedError):
    """The request makes sense, but tilewright cannot serve it."""


class OutOfMemory(Error, MemoryError):
    """There is no room for a result, a constant or scratch memory."""


class OverCapacity(Exception):
    """A size that the data decides exceeds its capacity. It has that symbol and the size, and never reaches a user."""


def invalid(where: str, expected: str, got: object) -> InvalidArgument:
    """`where` is "operation: argument"."""
    return InvalidArgument(f"{where}: expected {expected}, got {_brief.repr(got)}")


def invalid_kind(where: str, expected: str, got: object) -> InvalidArgument:
    return InvalidArgument(f"{where}: expected {expected}, got {'None' if got is None else type(got).__name__}")


def printable(text: str) -> str:
    """With all that a terminal would act on, or hide, spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


_brief = reprlib.Repr()
_brief.maxtuple = _brief.maxlist = 16
_brief.maxother = _brief.maxstring = 120
