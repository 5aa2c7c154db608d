"""The token stream: a command line with its batch files spliced in."""

import io
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from tilewright.core.errors import Error
from tilewright.ops.text import as_text

MAX_NESTING = 32
MAX_WORD = 1 << 16  # characters
# Of all that a command line splices in. A file counts each time, since two that include the next double it.
MAX_FILES, MAX_BYTES, MAX_WORDS = 20_000, 64 << 20, 2_000_000


@dataclass(frozen=True)
class Token:
    text: str
    place: str = "command line"

    def __post_init__(self) -> None:
        if len(self.text) > MAX_WORD:
            raise UsageError(self, f"expected at most {MAX_WORD} characters")

    def joined(self, more: str) -> "Token":
        return replace(self, text=self.text + more)


class UsageError(Error):
    """A token that cannot be understood."""

    def __init__(self, token: Token, cause: object) -> None:
        super().__init__(f"{token.place}: {_cut(repr(token.text), 200)}: {_cut(str(cause), 1000)}")


@dataclass
class _Files:
    """Reads batch files, and counts them against the limits."""

    count: int = 0
    size: int = 0
    words: int = 0

    def text(self, token: Token, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES - self.size + 1)
        except OSError as error:
            raise UsageError(token, f"cannot read {path}: {error.strerror}") from None
        text = as_text(io.BytesIO(data)).read().replace("\ufeff", "")  # files that were joined keep their marks
        self.count, self.size = self.count + 1, self.size + len(data)
        self.words += len(text.split(maxsplit=MAX_WORDS))
        if self.count > MAX_FILES or self.size > MAX_BYTES or self.words > MAX_WORDS:
            limits = f"{MAX_FILES} files, {MAX_BYTES >> 20} MB and {MAX_WORDS} words"
            raise UsageError(token, f"expected batch files to splice in at most {limits} in all")
        return text


def stream(arguments: Iterable[str], drivers: Container[str]) -> Iterator[Token]:
    """The arguments, each `--batch=FILE` replaced by that file's tokens, and each `--case=FILE` with its folder."""
    folders, files = [Path()], _Files()
    own: list[Path] = []  # where benchdnn keeps the driver's files, below its own folder

    def splice(tokens: Iterable[Token], reading: tuple[Path, ...]) -> Iterator[Token]:
        for token in tokens:
            option, _, name = token.text.partition("=")
            if not own and token.text.startswith("--") and token.text[2:] in drivers:  # the driver
                own.append(Path("inputs", option[2:]))
            if option == "--case":  # oneDNN's files name these from the driver's own folder
                homes = [home for folder in folders[1:] for home in folder.absolute().parents if home.name == "graph"]
                token = replace(token, text=f"--case={_find(token, name, folders + homes + own)}")
            if option != "--batch":
                yield token
                continue
            path = _find(token, name, folders + own)
            if (real := path.resolve()) in reading:
                raise UsageError(token, "this batch file includes itself")
            if len(reading) == MAX_NESTING:
                raise UsageError(token, f"expected batch files nested at most {MAX_NESTING} deep")
            if path.parent not in folders:
                folders.append(path.parent)
            yield from splice(_split(files.text(token, path), path), (*reading, real))

    return splice(map(Token, arguments), ())


def _find(token: Token, name: str, folders: list[Path]) -> Path:
    """Only the command line may name a pipe or a device, which can keep its reader waiting."""
    for path in (folder / name for folder in folders):
        if os.path.isfile(path) or (token.place == Token.place and os.path.exists(path) and not os.path.isdir(path)):
            return path
    raise UsageError(token, f"no such file in {', '.join(str(folder.absolute()) for folder in folders)}")


def _split(text: str, path: Path) -> list[Token]:
    tokens: list[Token] = []
    continued = False
    for number, line in enumerate(io.StringIO(text), 1):
        for word in takewhile(lambda word: not word.startswith("#"), line.split()):
            piece = word.removesuffix("\\")
            if tokens and (continued or not piece):
                tokens[-1] = tokens[-1].joined(piece)
            elif piece:
                tokens.append(Token(piece, f"{path}:{number}"))
            continued = piece != word
    return tokens


def _cut(text: str, length: int) -> str:
    return text[:length] + "..." * (len(text) > length)
