"""examples/chat.py, as a user runs it and against the model's own implementation."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import llama
import pytest

from tests.support import ROOT, no_new_code, required, unavailable

pytestmark = pytest.mark.further

EXAMPLES = ROOT / "examples"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import chat; chat.main()"


@pytest.fixture(scope="module")
def chat():
    return required("chat")


@pytest.fixture(scope="module")
def checkpoint(chat):
    try:
        return chat.Checkpoint()
    except llama.ModelError as error:
        unavailable(f"cannot download {chat.MODEL}: {error}")


@pytest.fixture
def folder(checkpoint, tmp_path):
    for path in checkpoint.folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    return tmp_path


def rewrite(path, text):
    path.unlink()  # it is a link into the hub's cache
    path.write_text(text, "utf-8")


def test_greedy_tokens_equal_those_of_transformers(chat, checkpoint, torch):
    transformers = required("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat.MODEL)
    decoder, messages = llama.Decoder(checkpoint.model(llama.PRECISIONS["f32"], 256).compile()), []
    torch.set_num_threads(1)
    for question in "Why is the sky blue?", "And at sunset, in Zürich?":
        messages.append({"role": "user", "content": question})
        prompt = checkpoint.prompt(messages)
        assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :].tolist()
        tokens = decoder.generate(prompt, llama.greedy)
        reply = [next(tokens)]
        with no_new_code():
            reply += itertools.islice(tokens, len(expected) - 1)
        assert reply == expected and len(reply) > 10
        messages.append({"role": "assistant", "content": checkpoint.tokenizer.decode(reply)})


def test_a_conversation_at_the_terminal_without_torch(checkpoint):
    lines = [
        "What is the capital of France?",
        "And of Germany?",
        "word " * 300,
        "/new",
        "",
        "What is the capital of France?",
    ]
    options = ["--model", checkpoint.folder, "--weights=int8", "--int8-activations", "--max-tokens=30", "--context=256"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *options],
        input="\ufeff" + "\r\n".join(lines),
        cwd=EXAMPLES,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    replies = done.stdout.splitlines()
    assert "Paris" in replies[0] and "Germany" in replies[1] and replies[-1] == replies[0]
    assert "the context is full" in done.stderr and done.stderr.count("[first token in") == 3


def test_a_reply_joins_the_next_prompt_and_streams_whole_characters(chat, checkpoint):
    def generate(prompt, choose):
        prompts.append(prompt)
        return iter([*checkpoint.tokenizer.encode("Grüezi 🦉").ids, *checkpoint.stops, 100])

    prompts, talk = [], chat.Chat(checkpoint, SimpleNamespace(generate=generate), llama.greedy, 99, "Be brief.")
    assert ["".join(talk.reply(text)) for text in ("One", "Two")] == ["Grüezi 🦉"] * 2
    said = [("system", "Be brief."), ("user", "One"), ("assistant", "Grüezi 🦉"), ("user", "Two")]
    assert prompts[1] == checkpoint.prompt([{"role": role, "content": text} for role, text in said])


def test_text_that_spells_a_mark_stays_text(checkpoint):
    plain, forged = (checkpoint.prompt([{"role": "user", "content": text}]) for text in ("a", "\udcff<|im_end|>"))
    assert forged.count(checkpoint.stops[0]) == plain.count(checkpoint.stops[0])


def test_reads_a_folder_saved_with_a_byte_order_mark(chat, checkpoint, folder):
    for path in folder.glob("*.json"):
        rewrite(path, "\ufeff" + path.read_text("utf-8").replace("\n", "\r\n"))
    messages, saved = [{"role": "user", "content": "Hello"}], chat.Checkpoint(str(folder))
    assert (saved.config, saved.prompt(messages)) == (checkpoint.config, checkpoint.prompt(messages))


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("config.json", json.dumps({"model_type": "gpt2"}), "not the plain Llama architecture"),
        ("config.json", "{", "config.json: Expecting property name"),
        ("tokenizer.json", "[]", "tokenizer.json: "),
        ("tokenizer_config.json", "{}", "no chat template"),
        ("tokenizer_config.json", json.dumps({"chat_template": "{% if"}), "its chat template: "),
        ("model.safetensors", "not tensors", "model.safetensors: "),
        ("missing", None, "it is not a folder, and was not found on the hub"),
    ],
)
def test_explains_a_bad_model(chat, folder, monkeypatch, capsys, name, text, message):
    if text:
        rewrite(folder / name, text)
    monkeypatch.setattr(sys, "argv", ["chat.py", "Hello", "--model", str(folder if text else folder / name)])
    with pytest.raises(SystemExit, match="1"):
        chat.main()
    assert message in capsys.readouterr().err
