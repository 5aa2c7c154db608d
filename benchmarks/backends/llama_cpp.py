"""llama.cpp, through its C API. It runs in a process of its own, to have the OpenMP and the BLAS that it ships."""

import ctypes
import functools
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import peers


class Settings(NamedTuple):
    file: Path
    context: int
    threads: int
    flash_attention: bool = True
    blas: bool = False

    def __str__(self) -> str:
        return self.file.stem + ", flash attention" * self.flash_attention + ", MKL" * self.blas


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls `function` in llama.cpp's process."""
    return _process().submit(function, *arguments).result()


def with_decoder(settings: Settings, function: Callable[..., Any], *arguments: object) -> Any:
    """For `apart`. The decoder is kept for the next call with these settings."""
    return function(_decoder(settings), *arguments)


@functools.cache
def _decoder(settings: Settings) -> "Decoder":
    return Decoder(settings)


@functools.cache
def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=peers.llama_cpp)


def _structure(**fields: type) -> type:
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items()]})


_OPAQUE = c_void_p * 64  # more than any structure of parameters holds. It is a call's last argument.
_NUMBERS = "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads n_threads_batch ctx rope pooling attention flash"
_ModelParameters = _structure(rest=_OPAQUE)
_ContextParameters = _structure(**dict.fromkeys(_NUMBERS.split(), c_int32), rest=_OPAQUE)
_Batch = _structure(count=c_int32, tokens=c_void_p, optional=c_void_p * 4, wants_logits=c_void_p)
_Log = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SIGNATURES: Mapping[str, tuple] = {  # the result, then the arguments
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_register": (None, c_void_p),
    "ggml_backend_unload": (None, c_void_p),
    "llama_log_set": (None, _Log, c_void_p),
    "llama_model_default_params": (_ModelParameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _ModelParameters),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_context_default_params": (_ContextParameters,),
    "llama_init_from_model": (c_void_p, c_void_p, _ContextParameters),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_rm": (ctypes.c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
}
_messages: list[bytes] = []
_log = _Log(lambda level, text, _: _messages.append(text))


@functools.cache
def _library() -> ctypes.CDLL:
    library = peers.llama_cpp()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.llama_log_set(_log, None)
    library.llama_backend_init()
    return library


def _require(result: Any) -> Any:
    if not result:
        raise RuntimeError(f"llama.cpp failed:\n{b''.join(_messages[-5:]).decode(errors='replace')}")
    return result


@functools.cache
def _model(file: Path) -> int:
    return _require(_library().llama_model_load_from_file(bytes(file), _library().llama_model_default_params()))


class Decoder:
    """A context, which is fed like the example's `Decoder`."""

    def __init__(self, settings: Settings) -> None:
        library, model = _library(), _model(settings.file)
        parameters = library.llama_context_default_params()
        parameters.n_ctx, parameters.flash = settings.context, settings.flash_attention
        parameters.n_threads = parameters.n_threads_batch = settings.threads
        blas = _require(library.ggml_backend_reg_by_name(b"BLAS"))
        library.ggml_backend_unload(blas)  # a new context takes every backend that is registered
        if settings.blas:
            library.ggml_backend_register(blas)
        self.context = _require(library.llama_init_from_model(model, parameters))
        if not settings.blas:
            library.ggml_backend_register(blas)
        self.vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))

    def rewind(self, count: int) -> None:
        _require(_library().llama_memory_seq_rm(_library().llama_get_memory(self.context), 0, count, -1))

    def feed(self, tokens: Sequence[int], skipped: int = 0) -> np.ndarray:
        """The logits are valid until the next call."""
        ids, wanted = (c_int32 * len(tokens))(*tokens), bytes(skipped) + b"\1" * (len(tokens) - skipped)
        batch = _Batch(len(tokens), ctypes.addressof(ids), wants_logits=ctypes.cast(wanted, c_void_p))
        _require(_library().llama_decode(self.context, batch) == 0)
        return np.ctypeslib.as_array(
            _library().llama_get_logits(self.context), (len(tokens) - skipped, self.vocabulary)
        )
