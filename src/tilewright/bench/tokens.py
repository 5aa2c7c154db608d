"""The token stream: a command line with its batch files spliced in."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path


@dataclass(frozen=True)
class Token:
    text: str
    place: str = "command line"


class UsageError(Exception):
    """A token that cannot be understood."""

    def __init__(self, token: Token, cause: object) -> None:
        super().__init__(f"{token.place}: {token.text!r}: {cause}")


def stream(arguments: Iterable[str]) -> Iterator[Token]:
    """The arguments, each `--batch=FILE` replaced by that file's tokens, and each `--case=FILE` with its folder."""
    folders = [Path()]
    own: list[Path] = []  # where benchdnn keeps the driver's files, below its own folder

    def splice(tokens: Iterable[Token], reading: tuple[Path, ...]) -> Iterator[Token]:
        for token in tokens:
            option, _, name = token.text.partition("=")
            if token.text == option != "--reset" and option.startswith("--") and not own:  # the driver
                own.append(Path("inputs", option[2:]))
            if option == "--case":  # oneDNN's files name these from the driver's own folder
                homes = [home for folder in folders[1:] for home in folder.absolute().parents if home.name == "graph"]
                token = replace(token, text=f"--case={_find(token, name, folders + homes + own)}")
            if option != "--batch":
                yield token
                continue
            path = _find(token, name, folders + own)
            if path.resolve() in reading:
                raise UsageError(token, "this batch file includes itself")
            if path.parent not in folders:
                folders.append(path.parent)
            try:
                text = path.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(token, f"cannot read {path} as UTF-8 text: {error}") from None
            yield from splice(_split(text, path), (*reading, path.resolve()))

    return splice(map(Token, arguments), ())


def _find(token: Token, name: str, folders: list[Path]) -> Path:
    for folder in folders:
        if os.path.exists(folder / name) and not os.path.isdir(folder / name):
            return folder / name
    raise UsageError(token, f"no such file in {', '.join(str(folder.absolute()) for folder in folders)}")


def _split(text: str, path: Path) -> list[Token]:
    tokens: list[Token] = []
    continued = False
    for number, line in enumerate(text.split("\n"), 1):
        for word in takewhile(lambda word: not word.startswith("#"), line.split()):
            piece = word.removesuffix("\\")
            if tokens and (continued or not piece):
                tokens[-1] = replace(tokens[-1], text=tokens[-1].text + piece)
            elif piece:
                tokens.append(Token(piece, f"{path}:{number}"))
            continued = piece != word
    return tokens
