"""Element types."""

import contextlib
import importlib
import sys
from typing import Any, Literal, Self

import numpy as np

from tilewright.core.errors import invalid
from tilewright.core.locks import cached_property, importing

Kind = Literal["float", "signed", "unsigned", "bool", "pointer"]
_NAMED: dict[str, "DType"] = {}


class DType(str):
    """A type, equal to its oneDNN name. There is one object per type."""

    kind: Kind
    bits: int  # as stored
    long_name: str  # NumPy's, ml_dtypes' and torch's
    logical: "DType"  # itself, except for 4-bit values held one to a byte

    def __new__(cls, name: str, kind: Kind, bits: int, long_name: str = "", logical: "DType | None" = None) -> Self:
        self = _NAMED[name] = super().__new__(cls, name)
        self.kind, self.bits, self.long_name, self.logical = kind, bits, long_name, logical or self
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (str(self),)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        bits = 1 if self.kind == "bool" else self.logical.bits
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.kind == "signed" else (0, (1 << bits) - 1)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        # ml_dtypes is slow to import, so it waits until one of its types is asked for.
        with importing:
            home = np if hasattr(np, self.long_name) else importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(home, self.long_name))
        return dtype

    @property
    def is_loaded(self) -> bool:
        """Whether `numpy` needs no import, as it cannot once there is an array of this type."""
        return hasattr(np, self.long_name) or "ml_dtypes" in sys.modules

    @cached_property
    def opaque(self) -> np.dtype[Any]:
        """Bytes of its size, which the runner takes for this type by the object's identity. It needs no import."""
        return np.dtype((np.void, self.bits // 8))


F64 = DType("f64", "float", 64, "float64")
F32 = DType("f32", "float", 32, "float32")
BF16 = DType("bf16", "float", 16, "bfloat16")
F16 = DType("f16", "float", 16, "float16")
F8_E5M2 = DType("f8_e5m2", "float", 8, "float8_e5m2")
F8_E4M3 = DType("f8_e4m3", "float", 8, "float8_e4m3fn")
F4_E2M1 = DType("f4_e2m1", "float", 4, "float4_e2m1fn")
E8M0 = DType("e8m0", "float", 8, "float8_e8m0fnu")
S64 = DType("s64", "signed", 64, "int64")
S32 = DType("s32", "signed", 32, "int32")
S8 = DType("s8", "signed", 8, "int8")
U8 = DType("u8", "unsigned", 8, "uint8")
S4 = DType("s4", "signed", 4, "int4")
U4 = DType("u4", "unsigned", 4, "uint4")
BOOL = DType("bool", "bool", 8, "bool")
PUBLIC = tuple(_NAMED.values())

# A NumPy array of a 4-bit type spends a byte on each value.
UNPACKED = {t: DType(f"{t} (a byte each)", t.kind, 8, t.long_name, t) for t in (F4_E2M1, S4, U4)}

# Only inside kernels.
S16 = DType("s16", "signed", 16, "int16")
U16 = DType("u16", "unsigned", 16, "uint16")
U32 = DType("u32", "unsigned", 32, "uint32")
U64 = DType("u64", "unsigned", 64, "uint64")

_SPELLINGS = {name: t for t in PUBLIC for name in (str(t), t.long_name)} | {"boolean": BOOL}


def named(name: str) -> DType:
    return _NAMED[name]


def as_dtype(value: object, where: str) -> DType:
    """Reads a short or long name, a NumPy type or a torch type."""
    if isinstance(value, DType):
        return value
    name = None
    if isinstance(value, str):
        name = value
    elif isinstance(value, np.dtype):
        name = value.name
    elif isinstance(value, type):
        with contextlib.suppress(TypeError):  # abstract, as np.floating is
            name = np.dtype(value).name
    elif type(value).__module__ == "torch":
        name = str(value).removeprefix("torch.")
    if name not in _SPELLINGS:
        raise invalid(where, "a type among " + ", ".join(PUBLIC), value)
    return _SPELLINGS[name]
