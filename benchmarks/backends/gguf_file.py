"""The chat example's checkpoint as llama.cpp reads it, quantized by llama.cpp's own tool."""

import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np

from benchmarks.harness import peers

if TYPE_CHECKING:
    from chat import Checkpoint


def quantized(checkpoint: "Checkpoint", kind: str) -> Path:
    """`kind` is one of the tool's, such as Q4_0. The file is kept for later runs."""
    path = peers.LLAMA_CPP_PREFIX / "models" / checkpoint.folder.name / f"{kind}.gguf"
    if not path.exists():
        peers.install_llama_cpp()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            exact, partial = Path(folder, "f32.gguf"), Path(folder, path.name)
            write(checkpoint, exact)
            tool = peers.LLAMA_CPP_PREFIX / "bin" / "llama-quantize"
            subprocess.run([tool, exact, partial, kind], check=True, capture_output=True)
            partial.replace(path)
    return path


def write(checkpoint: "Checkpoint", path: Path) -> None:
    """In f32, and with no tokenizer, since both sides are given the same tokens."""
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_block_count(config.layers)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.theta)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, tensor in checkpoint.tensors().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring pairs, not a head's halves
            tensor = tensor.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
