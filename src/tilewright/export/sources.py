"""The C that is written for each export: its public header, and the facts that `library.c` is compiled with."""

import re
import string
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.compiler.call.interface import Interface
from tilewright.core.desc import MAX_ELEMENTS, MAX_RANK, Desc
from tilewright.core.dims import Symbol, Symbolic
from tilewright.core.errors import printable
from tilewright.cpu.codegen.args import THREAD_BYTES
from tilewright.cpu.codegen.binder import SMALL_TABLE
from tilewright.cpu.runtime import pool
from tilewright.cpu.runtime.image import Image
from tilewright.cpu.runtime.native import TOO_LARGE_MESSAGE
from tilewright.cpu.runtime.runner import STOPPED
from tilewright.cpu.runtime.table import Argument, Operand, Plan, Table, dlpack_type
from tilewright.cpu.target import host
from tilewright.engine import block_file

FOLDER = Path(__file__).parent
_CODE_NAMES = {0: "kDLInt", 1: "kDLUInt", 2: "kDLFloat", 4: "kDLBfloat", 6: "kDLBool"}
_LONGEST = 400  # characters of a name or a shape


def header(name: str, interface: Interface, image: Image) -> str:
    lines = [f"//   {_commented(title)}: {_commented(text)}" for title, text in _described(interface)]
    count, lines = interface.count, lines[:-1] if interface.trimming else lines
    return string.Template((FOLDER / "header.h.in").read_text("ascii")).substitute(
        name=name,
        architecture=image.isa.architecture,
        isa=_commented(image.isa.name),
        inputs="\n".join(lines[:count]) or "//   none",
        outputs="\n".join(lines[count:]) or "//   none",
        input_count=count,
        output_count=len(lines) - count,
    )


def facts(name: str, interface: Interface, image: Image, functions: Mapping[str, int], identity: bytes) -> str:
    """`functions` has the offset of each of the runner's in the code."""
    isa, (*starts, nbytes) = image.isa, block_file.offsets([*map(len, image.constants)])
    known: Mapping[str, Any] = host.X86_FEATURES if isa.architecture == "x86_64" else host.system.ARM_FEATURES
    macros = {
        "PUBLIC(part)": f"{name}_##part",
        "ISA": _literal(isa.name),
        "FEATURES": "".join(_braced([_literal(feature), *known[feature]]) + ", " for feature in isa.features),
        "HAS_TILES": int(bool(isa.tile_dots)),
        "SVE_BITS": isa.vector_bits * isa.is_scalable,
        "ARGUMENTS": len(image.dtypes),
        "SOURCES": len(image.symbols),
        "CONSTANTS": len(image.constants),
        "WEIGHTS_NAME": _literal(f"{name}.weights"),
        "WEIGHTS_BYTES": f"{nbytes}u",
        "IDENTITY": _literal(identity),
        "MAGIC": _literal(block_file.MAGIC),
        "PAGE": block_file.PAGE,
        "MAX_RANK": MAX_RANK,
        "MAX_ELEMENTS": MAX_ELEMENTS,
        "THREAD_BYTES": THREAD_BYTES,
        "SMALL_TABLE": SMALL_TABLE,
        "RUN_STOPPED": STOPPED,
        "HAS_SHAPES": int(bool(interface.trimming)),
        "HAS_CAPACITIES": int(bool(interface.least_capacities)),
        "TOO_LARGE_MESSAGE": _literal(TOO_LARGE_MESSAGE),
        "HOST_FUNCTIONS": ", ".join(host.system.HOST_FUNCTIONS),
        "HOST_AT": int(min(pool.Host)),
        **{constant: getattr(pool, constant) for constant in ("MAX_THREADS", "SLOTS_AT", "SLOT_WORDS")},
        **{f"{type(word).__name__.upper()}_{word.name}": int(word) for word in (*pool.Control, *pool.Slot)},
        **{f"{function.upper()}_AT": offset for function, offset in functions.items()},
    }
    ranks = (len(trimmed.shape) if trimmed else 0 for trimmed in interface.trimmed)
    tensors = (
        _braced([*map(_literal, texts), position, int(not (desc.is_array and desc.is_dense)), rank])
        for texts, position, desc, rank in zip(_described(interface), interface.positions, interface.descs, ranks)
    )
    arrays = {
        "const Tensor tensors": tensors,
        "const size_t constants_at": starts,
        "const char *const requirements": map(_literal, image.requirements),
        "const char *const faults": (_literal(fault) if isinstance(fault, str) else 0 for fault in image.faults),
        "const int capacity_of": (1 + image.symbols.index(f) if isinstance(f, Symbol) else 0 for f in image.faults),
    }
    return "\n".join(
        [
            *(f"#define {macro} {value}" for macro, value in macros.items()),
            *(
                f"typedef struct {{ int64_t {', '.join(s._fields)}; }} {s.__name__};"
                for s in (Plan, Argument, Operand, Table)
            ),
            *(f"static {array}[] = {_braced([*items, '{0}'])};" for array, items in arrays.items()),
            "",
        ]
    )


def _described(interface: Interface) -> Iterator[tuple[str, str]]:
    """Each tensor's title, and what it must be."""
    signature, count = interface.signature, interface.count
    names = [place.removeprefix(f"{signature.title}: ") for place in signature.places]
    names[count:] = signature.result_names or names[count:]
    for number, (name, desc, first) in enumerate(zip(names, interface.descs, interface.firsts)):
        title = f"input {number}" if number < count else f"output {number - count}"
        text = _layout(interface.trimmed[number] or desc) + ", written in place" * (number in interface.written)
        yield f"{title} ({name[:_LONGEST]})", text if first == number else f"input {first} itself"


def _layout(desc: Desc) -> str:
    if not desc.is_array:
        return f"{_type(Desc((), 'u8'))}, shape {_listed([desc.nbytes])}, the bytes of {repr(desc)[:_LONGEST]}"
    is_open = [isinstance(s, Symbolic) and bool(s.symbol) and repr(s).startswith("stride ") for s in desc.strides]
    dense = Desc.dense(desc.shape, desc.dtype).strides
    is_row_major = not any(is_open) and all(a == b or n == 1 for a, b, n in zip(desc.strides, dense, desc.shape))
    strides = _listed("any" if free else stride for free, stride in zip(is_open, desc.strides))
    return f"{_type(desc)}, shape {_listed(desc.shape)}" + f", strides {strides}" * (not is_row_major)


def _type(desc: Desc) -> str:
    bits, code = divmod(dlpack_type(desc.dtype) & 0xFFFF, 256)
    return f"{desc.dtype} {{{_CODE_NAMES.get(code, code)}, {bits}, 1}}"


def _listed(items: Iterable[object]) -> str:
    return f"({', '.join(map(str, items))[:_LONGEST]})"


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _literal(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else printable(text).encode()
    return '"' + "".join(f"\\{byte:03o}" for byte in data) + '"'


def _commented(text: str) -> str:
    """Nothing is left that could end a line, join the next one to it, or open or close another kind of comment."""
    plain = urllib.parse.quote(text, safe=" !\"#$&'()*+,/:;<=>@[]^`{|}", errors="backslashreplace")
    return re.sub(r"(?<=\*)/|/(?=\*)", "%2F", plain)
