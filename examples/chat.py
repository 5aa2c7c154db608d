"""Chat with a pretrained language model that runs on tilewright alone.

pip install ".[examples]"
python examples/chat.py [PROMPT] [--weights f32|bf16|int8|int4] [--int8-activations]
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import jinja2.sandbox
import llama
import numpy as np
from llama import PRECISIONS, Choose, Config, ContextFull, Decoder, Llama, ModelError, Precision, sampler
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tilewright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors"]
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them

Message = dict[str, str]


class Checkpoint:
    """A model as `transformers` saves it, in a folder or on the hub."""

    def __init__(self, name: str = MODEL) -> None:
        self.folder = Path(name) if Path(name).is_dir() else _download(name)
        self.weights, settings = sorted(self.folder.glob("model*.safetensors")), self._json("config.json")
        self.config = Config.read(settings)
        try:
            self.tokenizer = Tokenizer.from_str(self._text("tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"tokenizer.json: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

        options = self._json("tokenizer_config.json")
        has_template_file = (self.folder / "chat_template.jinja").exists()
        self._template = self._text("chat_template.jinja") if has_template_file else options.get("chat_template")
        tokens = {key: value for key, value in options.items() if key.endswith("_token")}
        self._marks = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
        if (self.folder / "generation_config.json").exists():
            settings |= self._json("generation_config.json")
        self.stops = np.ravel(settings.get("eos_token_id")).tolist()

    def tensors(self) -> dict[str, np.ndarray]:
        import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that safetensors asks for, and is slow to import

        tensors: dict[str, np.ndarray] = {}
        for path in self.weights:
            try:
                tensors |= load_file(path)
            except (SafetensorError, TypeError) as error:
                raise ModelError(f"{path.name}: {error}") from None
        if not tensors:
            raise ModelError("it has no model.safetensors")
        return tensors

    def model(self, precision: Precision, context: int) -> Llama:
        return Llama(self.config, self.tensors(), precision, min(context, self.config.positions))

    def decoder(self, precision: Precision, context: int, engine: str) -> Decoder:
        """After the first time, its program and packed weights are mapped from the cache."""
        key, files = repr((self.config, precision, context, engine)), [*self.weights, llama.__file__, __file__]
        return Decoder(tw.cached(lambda: self.model(precision, context).compile(engine), key, files), engine)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens of a conversation, up to where the model's reply begins."""
        if not isinstance(self._template, str):
            raise ModelError("it has no chat template: choose a model that was tuned for chat")
        messages = [message | {"content": self._plain(message["content"])} for message in messages]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            template = environment.from_string(self._template, self._marks | {"raise_exception": _refuse})
            text = template.render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ModelError(f"its chat template: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False).ids or _refuse("it gave no text")

    def _plain(self, text: str) -> str:
        """Text that spells one of the marks between turns stays text, by a space of no width in it."""
        for token in self.tokenizer.get_added_tokens_decoder().values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]}\u200b{token.content[1:]}")
        return text.encode(errors="replace").decode()

    def _text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self._text(name))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name}: {error}") from None
        if not isinstance(found, dict):
            raise ModelError(f"{name}: expected a JSON object")
        return found


def _download(name: str) -> Path:
    """What the hub's cache has is used as it is: importing its client would take as long as all the rest."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    with contextlib.suppress(OSError, ValueError):
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text("ascii")
        if all((folder / file).exists() for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json")):
            return folder
    try:
        with open(huggingface_hub.hf_hub_download(name, "config.json"), "rb") as file:
            Config.read(json.load(file))  # another architecture is refused before its weights come
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"it is not a folder, and was not found on the hub ({cause})") from None


def _refuse(message: str) -> Any:
    raise ModelError(f"its chat template: {message}")


class Chat:
    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, choose: Choose, limit: int, system: str | None):
        self.checkpoint, self.decoder, self.choose, self.limit = checkpoint, decoder, choose, limit
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.times: list[float] = []  # when each token of the last reply came

    def reply(self, text: str) -> Iterator[str]:
        """Yields the reply piece by piece. As much as was yielded joins the conversation."""
        asked, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        prompt = self.checkpoint.prompt([*self.opening, *self.turns, asked])
        stream, self.times = DecodeStream(skip_special_tokens=True), []
        try:
            for token in itertools.islice(self.decoder.generate(prompt, self.choose), self.limit):
                self.times.append(time.perf_counter())
                if token in self.checkpoint.stops:
                    break
                if piece := stream.step(self.checkpoint.tokenizer, token):  # a character may take several tokens
                    answer["content"] += piece
                    yield piece
        finally:
            self.turns += [asked, answer] if self.times else []


def print_reply(chat: Chat, text: str) -> None:
    start = time.perf_counter()
    try:
        with contextlib.closing(chat.reply(text)) as pieces:
            for piece in pieces:
                print(CONTROL_CHARACTERS.sub("", piece), end="", flush=True)
    finally:
        print(flush=True)
    first, *later = chat.times
    rate = f", then {len(later)} more at {len(later) / (later[-1] - first):.0f} a second" if later else ""
    cut = "; stopped by --max-tokens" * (len(chat.times) == chat.limit)
    print(f"[first token in {first - start:.2f} s{rate}{cut}]", file=sys.stderr)


def converse(chat: Chat) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - it gives `input` line editing, where the system has it

    print("Ctrl-C stops a reply, /new starts afresh, and /quit or Ctrl-D leaves.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (text := input("> " * sys.stdin.isatty()).lstrip("\ufeff").strip()) != "/quit":
            if text == "/new":
                chat.turns.clear()
            elif text:
                try:
                    print_reply(chat, text)
                except ContextFull as error:
                    print(f"[{error}. Type /new, or run with a larger --context]", file=sys.stderr)
                except KeyboardInterrupt:
                    print("[stopped]", file=sys.stderr)


def within(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= kind(text) <= high:
            wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {text}")
        return kind(text)

    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompt", nargs="?", help="answer this and leave (default: chat at the terminal)")
    add("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub (default: %(default)s)")
    add("--weights", choices=PRECISIONS, default="bf16", help="default: %(default)s")
    add("--int8-activations", action="store_true", help="with int8 or int4 weights: faster, and a little less exact")
    add("--engine", default="cpu", help='"cpu", or a GPU such as "cuda" (default: %(default)s)')
    add("--system", metavar="TEXT", help="the system prompt (default: the model's)")
    add("--temperature", type=within(float, 0, 100), default=0, help="default: 0, which takes the likeliest token")
    add("--top-p", type=within(float, 0.001, 1), default=0.9, help="the share of the probability to draw from")
    add("--seed", type=within(int, 0), help="makes sampling repeat")
    add("--max-tokens", type=within(int, 1, 2**31), default=512, help="in each reply (default: %(default)s)")
    add("--context", type=within(int, 1), default=4096, help="tokens that the cache holds (default: %(default)s)")
    options = parser.parse_args()
    precision = PRECISIONS[options.weights]
    if options.int8_activations:
        if not options.weights.startswith("int"):
            parser.error("--int8-activations needs --weights int8 or int4")
        precision = precision._replace(activations="s8")
    sys.stdout.reconfigure(errors="replace")
    try:
        checkpoint, start = Checkpoint(options.model), time.perf_counter()
        checkpoint.prompt([{"role": "user", "content": ""}])  # a model that cannot chat is refused before compiling
        decoder = checkpoint.decoder(precision, options.context, options.engine)
        print(f"[ready in {time.perf_counter() - start:.1f} s]", file=sys.stderr)
        choose = sampler(options.temperature, options.top_p, options.seed)
        chat = Chat(checkpoint, decoder, choose, options.max_tokens, options.system)
        if options.prompt is None:
            sys.stdin.reconfigure(errors="replace")
            converse(chat)
        else:
            print_reply(chat, options.prompt)
    except (ModelError, tw.Error) as error:
        parser.exit(1, f"cannot run {options.model}: {error}\n")
    except ContextFull as error:
        parser.exit(1, f"{error}. Run with a larger --context; this model allows {checkpoint.config.positions}.\n")
    except BrokenPipeError:  # the reader has had enough, and nothing more may be flushed to it
        os._exit(1)
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
