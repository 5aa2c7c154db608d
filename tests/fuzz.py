"""Fuzzes our parsers with atheris: `python -m tests.fuzz [PARSER...] [--seconds N]`.

A parser may raise `tw.Error`. Any other error is a finding, and so are a slow input and text that is not plain. No code
is generated. One input for each place that fails is left in the folder that it prints.
"""

import argparse
import contextlib
import copy
import functools
import importlib
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parent
SLOW_SECONDS, MOST_MEMORY = 2, 4 << 30
NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, 13, -1, -1, -2, -3, 1 << 16, 1 << 31, 1 << 39, (1 << 63) - 1, -(1 << 63)]
REALS = [0.0, -1.0, 0.5, 1e-9, 1e9, float("inf"), float("nan")]
TEXTS = ["", "\x1b[2J\n", "[/red]", "é", "1" * 400]


def plain(line):
    assert line.isprintable(), line


class Graphs:
    module = "tilewright.graph"

    def seeds(self):
        import tilewright as tw

        for case in importlib.import_module("tests.frontends.graph.cases").CASES.values():
            tw.graph.Graph([case.op]).save("seed.json")
            yield json.dumps(json.loads(Path("seed.json").read_bytes())).encode()
        yield (TESTS / "data" / "graph-v3.13.json").read_bytes()

    def changed(self, data, rng):
        holders = [top := json.loads(data)]
        places = []
        for holder in holders:
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                holders += [value] * isinstance(value, dict | list)
                places += [(holder, key)] * (1 if isinstance(value, str) else 3)
        holder, key = rng.choice(places)
        others = [each[name] for each, name in places if type(each[name]) is type(holder[key])]
        if rng.random() < 0.15:
            del holder[key]
        else:
            odd = {int: NUMBERS, float: REALS, str: TEXTS, list: [[], [2], [1] * 12, [2, 3, 4, 5]]}
            holder[key] = json.loads(json.dumps(rng.choice(rng.choice([others, odd.get(type(holder[key]), [None])]))))
        return json.dumps(top).encode()

    def read(self, data):
        import tilewright as tw

        Path("graph.json").write_bytes(data)
        graph = tw.graph.load("graph.json")
        for partition in graph.partitions():
            plain(repr(partition.ops))
            if partition.supported:
                partition.translation().traced()
        graph.save("saved.json")


class Models:
    module = "tilewright.onnx"

    def seeds(self):
        """ONNX's node tests. Small inputs become initializers, since shapes are made from them."""
        import onnx

        from tilewright.onnx import backend

        with warnings.catch_warnings(action="ignore"):
            cases = importlib.import_module("onnx.backend.test.case.node").collect_testcases(None)
        for case in cases:
            if "_expanded" not in case.name and backend.is_compatible(case.model):
                model = copy.deepcopy(case.model)  # ONNX gives every caller the same one
                graph = model.graph
                for declared, array in zip(graph.input[1:], case.data_sets[0][0][1:]):
                    if getattr(array, "size", 9) <= 8:
                        graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
                yield model.SerializeToString()

    def changed(self, data, rng):
        import numpy as np
        import onnx

        messages, places = [model := onnx.ModelProto.FromString(data)], []
        for message in messages:
            for field, value in message.ListFields():
                if field.message_type:
                    messages += value if field.is_repeated else [value]
                places += [(message, field, value)] * (1 if field.type == field.TYPE_STRING else 2)
        message, field, value = rng.choice(places)
        if field.name == "dim_value" and rng.random() < 0.3:
            message.dim_param = rng.choice(["n", "m", *TEXTS])
        elif field.name == "raw_data":
            array = onnx.numpy_helper.to_array(message).copy()
            array.flat[rng.randrange(array.size)] = np.array(rng.choice(REALS if array.dtype.kind == "f" else NUMBERS))
            message.raw_data = array.tobytes()
        elif field.is_repeated and (field.message_type or rng.random() < 0.3):
            value.pop(rng.randrange(len(value))) if rng.random() < 0.5 else value.append(rng.choice(value))
        elif field.message_type:
            message.ClearField(field.name)
        else:
            kind = type(value[0] if field.is_repeated else value)
            names = [*TEXTS, *(text for _, _, text in places if isinstance(text, str))]
            new = rng.choice({int: NUMBERS, float: REALS, str: names, bytes: [*map(str.encode, names)]}[kind])
            with contextlib.suppress(ValueError):  # an enumeration, or a narrow integer, that cannot hold it
                if field.is_repeated:
                    value[rng.randrange(len(value))] = new
                else:
                    setattr(message, field.name, new)
        return model.SerializeToString()

    def read(self, data):
        import tilewright as tw

        with mock.patch.object(tw, "Program", self.uncompiled):
            model = tw.onnx.load(data)
        assert all(isinstance(each.name, str) for each in model.get_inputs() + model.get_outputs())

    @staticmethod
    def uncompiled(signature):
        import tilewright as tw

        plain(repr([*signature.graph.inputs.values()]))
        return mock.Mock(side_effect=tw.Unsupported("it would run"))


class Texts:
    def changed(self, data, rng):
        """One word or number, for another of the seeds'."""
        parts = re.split(r"([a-zA-Z_]+|[0-9]+)", data.decode())
        odd = [*map(str, NUMBERS), *TEXTS]
        parts[rng.randrange(len(parts))] = rng.choice(rng.choice([odd, self.words]))
        return "".join(parts).encode()

    @functools.cached_property
    def words(self):
        return sorted({*re.findall(r"\w+|\W", b" ".join(self.seeds()).decode())})


class Batches(Texts):
    module = "tilewright.bench.script"

    def seeds(self):
        for paragraph in (TESTS / "data" / "gpu_problems.txt").read_bytes().split(b"\n\n")[1:]:
            yield from (paragraph.split()[0] + b" " + line for line in paragraph.splitlines())
        yield b"--graph --dt=1:f16 --in-shapes=0:2x3*ab+1:- --op-attrs=3:axis:1*mode:- --op-kind=2:Add --case=batch"
        yield b"--ip --match=.*a+ --cfg=u8s8u8 --perf-template=%-Gflops%,%prb% --sample=3 -v1 \\\n ic1oc1_nname # no"
        yield b"--sum --start=1 --mode=L --ctx-exe=2:0 2x2 --batch=batch"

    def read(self, data):
        from tilewright.bench.script import Script

        if b"/" not in data:  # so that it names no file outside the scratch folder
            Path("batch").write_bytes(data)
            next(iter(Script(["--batch=batch"])), None)


class Logs(Texts):
    module = "tilewright.cli.logs"

    def seeds(self):
        return (TESTS / "data" / "verbose.log").read_bytes().splitlines()

    def read(self, data):
        from tilewright.cli.logs import show_log

        Path("log").write_bytes(data)
        show_log(Path("log"), None, False, lambda text: plain(text.replace("\n", "") if "  ms  " in text else text))


class Tags(Texts):
    module = "tilewright.bench.data"

    def seeds(self):
        return b"a ba nhwc aBcd16b ABcd4b16a4b gOIhw8i8o ldigo aBx16b axb x any".split()

    def read(self, data):
        """A tag that is taken must give each element a place of its own, and read back as it is spelled."""
        import tilewright as tw
        from tilewright.bench.data import expand_tag

        for rank in range(7):
            with contextlib.suppress(tw.InvalidArgument):
                desc = tw.Desc((3,) * rank, "u8", expand_tag(data.decode(errors="replace"), rank))
                assert desc.nbytes >= 3**rank and not desc.overlaps_itself
                assert tw.Desc(desc.shape, "u8", desc.layout).same_layout(desc)


PARSERS = {"graph": Graphs(), "onnx": Models(), "batch": Batches(), "log": Logs(), "tag": Tags()}


class Slow(BaseException):
    pass


def attempt(parser, data):
    """Whether it was taken."""
    import tilewright as tw

    try:
        parser.read(data)
    except tw.Error as error:
        plain(str(error))
        return False
    return True


def fuzz(parser, seconds):
    """In a process of its own, whose working directory is for scratch."""
    import atheris

    from tilewright.core import tags  # and with it the compiler, whose branches are not to steer

    atheris.instrument_func(tags.parse_tag)
    with atheris.instrument_imports(include=["tilewright"]):
        importlib.import_module(parser.module)
    os.mkdir("corpus")
    for number, seed in enumerate(parser.seeds()):
        Path("corpus", str(number)).write_bytes(seed)

    def too_slow(*_):
        raise Slow

    def try_one(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, SLOW_SECONDS)
        try:
            attempt(parser, data)
        except (Exception, Slow) as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in frames[::-1] if "/src/" in frame.filename), frames[-1])
            file = Path(f"found-{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}")
            if not file.exists():
                file.write_bytes(data)
                print(f"{file}: {error!r:.200}", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def mutate(data, longest, seed):
        """Mostly within the format, since few changes to bytes get past its syntax."""
        rng = random.Random(seed)
        if rng.random() < 0.7:
            with contextlib.suppress(Exception):
                return parser.changed(data, rng)[:longest]
        return atheris.Mutate(data, longest)

    signal.signal(signal.SIGVTALRM, too_slow)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    options = f"-max_total_time={seconds}", "-seed=1", "-max_len=16384", "-len_control=0", "-rss_limit_mb=0"
    atheris.Setup([sys.argv[0], "corpus", *options], try_one, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", metavar="PARSER", help=f"of {', '.join(PARSERS)}; all by default")
    options.add_argument("--seconds", type=int, default=40, help="for each parser")
    options.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given, has_failed = options.parse_args(), False
    if given.here:
        fuzz(PARSERS[given.parsers[0]], given.seconds)
    for name in given.parsers or PARSERS:
        folder = tempfile.mkdtemp(prefix=f"fuzz-{name}-")
        command = sys.executable, "-m", "tests.fuzz", "--here", name, f"--seconds={given.seconds}"
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True, errors="replace")
        findings = len([*Path(folder).glob("found-*")])
        print(f"{name}: {findings} findings in {folder}. {done.stderr.splitlines()[-1]}", flush=True)
        print(done.stderr[-3000:] * bool(done.returncode), end="")
        has_failed |= bool(findings or done.returncode)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
