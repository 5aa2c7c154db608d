"""The data that a model keeps in files beside it."""

import math
import os
from collections import Counter
from pathlib import Path

import onnx

from tilewright.core.arrays import Array, aligned_bytes
from tilewright.engine.fingerprints import Fingerprint

MAX_READS = 2  # of each byte of a file, on average: overlapping tensors would multiply a small one


class ExternalData:
    """Raises ValueError or OSError, for the caller to say which tensor's data it is."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._spans: dict[tuple[Path, int, int], Array] = {}
        self.fingerprints: dict[str, Fingerprint] = {}  # from before each file was read
        self._bytes_read = Counter[int]()  # by inode, since links give a file many names

    def bytes_of(self, tensor: onnx.TensorProto, itemsize: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._resolved(location := os.fsdecode(entries.get("location", "")))
        if self._model and location not in self.fingerprints:
            self.fingerprints[location] = Fingerprint.of(self._model.parent / location)
        status, offset = file.stat(), int(entries.get("offset", 0))
        length = int(entries.get("length", status.st_size - offset))
        if min(offset, length) < 0 or offset + length > status.st_size:
            found = f"{status.st_size} bytes, of {offset + length}"
            raise ValueError(f"its external data file {location!r} is truncated: {found}")
        length = min(length, math.prod(tensor.dims) * itemsize)
        if (span := (file, offset, length)) not in self._spans:
            self._bytes_read[status.st_ino] += length
            if self._bytes_read[status.st_ino] > MAX_READS * status.st_size:
                raise ValueError(f"the tensors in {location!r} overlap, to more than {MAX_READS} times its size")
            with file.open("rb") as opened:
                opened.seek(offset)
                self._spans[span] = (data := aligned_bytes(length))[: opened.readinto(data.data)]
        return self._spans[span]

    def _resolved(self, location: str) -> Path:
        if self._model is None:
            raise ValueError(f"it is external data, in {location!r}, so the model must be loaded by its path")
        outside = ValueError(f"its external data, {location!r}, lies outside the model's folder")
        if Path(location).is_absolute() or os.pardir in Path(os.path.normpath(location)).parts:
            raise outside
        if not (self._model.parent / location).is_file():
            raise ValueError(f"its external data file {location!r} is missing from {self._model.parent}")
        file = (self._model.parent / location).resolve(strict=True)
        if not any(map(file.is_relative_to, _allowed_folders(self._model))):
            raise outside
        return file


def _allowed_folders(model: Path) -> list[Path]:
    """Where links may lead. Those of Hugging Face's cache end in a repository's blobs, or in those that all share."""
    folder = model.parent.resolve()
    repositories = [each.parent for each in folder.parents if each.name == "snapshots" and "--" in each.parent.name]
    stores = [owner / "blobs" for repository in repositories for owner in (repository, repository.parent)]
    return [folder, model.resolve().parent, *stores]
