"""The file that tells `tw.load` how an exported program is called. C needs none of it."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from tilewright.compiler import saved
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.call.trimming import Trimming
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.errors import InvalidArgument, Unsupported

FORMAT = 1  # of the whole folder
SUFFIX = ".tilewright.json"


class Manifest(NamedTuple):
    interface: Interface
    library: str  # its SHA-256

    def text(self) -> str:
        interface = self.interface.without_operations()
        signature, gaps = interface.signature, [*interface.gaps.items()]
        parts = signature.graph, signature.names, signature.inputs, signature.outputs, signature.title
        operands = interface.descs, interface.firsts, interface.written
        stored = saved.plain((parts, operands, gaps, *(interface.trimming or ())))
        contents = {"library": self.library, "interface": stored}
        return json.dumps({"format": FORMAT, "checksum": _checksum(contents), **contents}, default=_named_tuple) + "\n"

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            found = json.loads(path.read_bytes())
            if (version := found.pop("format")) > FORMAT:
                raise Unsupported(f"load: {path} has format {version}, and this release reads up to {FORMAT}")
            if found.pop("checksum") != _checksum(found):  # the library would trust a wrong count of tensors
                raise ValueError
            parts, (descs, firsts, written), gaps, *rest = saved.built(found["interface"])
            interface = Interface(
                Signature(*parts), descs, firsts, written, dict(gaps), Trimming(*rest) if rest else None
            )
            return Manifest(interface, found["library"])
        except OSError as error:
            raise InvalidArgument(f"load: cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InvalidArgument(f"load: {path} is damaged, or is not tilewright's") from None


def _checksum(contents: object) -> str:
    """Of what it says, however it is spaced, encoded and ordered."""
    return hashlib.sha256(json.dumps(contents, default=_named_tuple, sort_keys=True).encode()).hexdigest()


def _named_tuple(item: object) -> object:
    if isinstance(item, type) and hasattr(item, "_fields"):
        return {"typename": item.__name__, "field_names": item._fields, "rename": True}
    raise Unsupported(f"export: expected dicts whose keys are text or numbers, got {type(item).__name__}")
