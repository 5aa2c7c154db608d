"""ONNX's own node tests: all that are in the default domain and have no strings. The docs list the exceptions."""

import dataclasses
import functools
import importlib
import re
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import model, node, session
from tests.support import ROOT, required

pytestmark = pytest.mark.further

SHARES = 8


@functools.cache
def cases():
    """Without the copies that spell out a function."""
    string = required("onnx").TensorProto.STRING
    importlib.import_module("tilewright.onnx.backend")
    with warnings.catch_warnings(action="ignore"):
        found = importlib.import_module("onnx.backend.test.case.node").collect_testcases(None)

    def is_in_scope(graph):
        types = [each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)]
        return string not in types and not any(each.domain for each in graph.node)

    return [case for case in found if "_expanded" not in case.name and is_in_scope(case.model.graph)]


def arrays(given):
    onnx = required("onnx")
    return [onnx.numpy_helper.to_array(x) if hasattr(x, "dims") else x for x in given]


def check(case):
    prepared, runner = tw.onnx.backend.prepare(case.model), importlib.import_module("onnx.backend.test.runner").Runner
    for inputs, outputs in case.data_sets:
        expected = [*map(np.asarray, arrays(outputs))]
        runner.assert_similar_outputs(expected, prepared.run(arrays(inputs)), case.rtol, case.atol)


def expecting(case, *outputs):
    return dataclasses.replace(case, data_sets=[(case.data_sets[0][0], outputs)])


def as_the_runtime(case):
    return expecting(case, *session(case.model).run(None, {"x": arrays(case.data_sets[0][0])[0]}))


def in_f64(case):
    exact = np.fft.ifft(arrays(case.data_sets[0][0])[0].astype(np.float64) @ [1, 1j], axis=1)
    return expecting(case, np.stack([exact.real, exact.imag], -1).astype(np.float32))


def any_numbers(case):
    """Only the shapes and the types. `test_random.py` has the distributions."""
    return dataclasses.replace(case, atol=1e9)


def of_tensors(case):
    """The model between nodes that make its sequences and optionals from tensors, and take them apart again."""
    graph, [(inputs, outputs)] = case.model.graph, case.data_sets
    nodes, feeds, constants, expected = [*graph.node], {}, {}, {}
    for value, x in zip(graph.input, inputs, strict=True):
        name = f"{value.name} held" if value.type.HasField("optional_type") else value.name
        nodes += [node("Optional", "" if x is None else name, value.name)] * (name != value.name)
        if isinstance(x, list):
            feeds |= (items := {f"{name} {n}": item for n, item in enumerate(x)})
            nodes.append(
                required("onnx").helper.make_node("SequenceConstruct" if x else "SequenceEmpty", items, [name])
            )
        elif x is not None:
            feeds[name] = np.asarray(x)
    for value, y in zip(graph.output, outputs, strict=True):
        name = f"{value.name} held" if value.type.HasField("optional_type") else value.name
        nodes += [node("OptionalGetElement", value.name, name)] * (name != value.name)
        if isinstance(y, list):
            constants |= {str(n): n for n in range(len(y))}
            nodes += [node("SequenceAt", f"{name},{n}", f"{name} {n}") for n in range(len(y))]
            nodes.append(node("SequenceLength", name, f"{name} length"))
            expected |= {f"{name} {n}": item for n, item in enumerate(y)} | {f"{name} length": len(y)}
        else:
            expected[name] = y
    built = model(nodes, feeds, constants, ",".join(expected), case.model.opset_import[0].version)
    return dataclasses.replace(case, model=built, data_sets=[([*feeds.values()], [*expected.values()])])


# By the docs' words for each: the tests, how they fail, and what is checked in their place.
EXCEPTIONS = {
    "`AveragePool`": (
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        AssertionError,
        as_the_runtime,
    ),
    "`Bernoulli`": ("bernoulli.*", None, any_numbers),  # without a seed, it may pass by chance
    "`DFT`": ("dft_inverse(_opset19)?", AssertionError, in_f64),
    "`Dropout`": ("training_dropout(_default)?(_mask)?", AssertionError, any_numbers),
    "`ImageDecoder`": ("image_decoder_.*", tw.Unsupported, None),
    "Sequences": (
        "(identity|optional_get_element)_sequence|(if|loop13)_seq|sequence_(insert|map)_.*|split_to_sequence_.*",
        tw.Unsupported,
        of_tensors,
    ),
    "Optionals": (
        "(identity|if)_opt|loop16_seq_none|optional_(get_element_optional_.*|has_element_(tensor|optional|empty_optional)_input)",
        tw.Unsupported,
        of_tensors,
    ),
}


def exception_for(case):
    return next(
        (title for title, (names, *_) in EXCEPTIONS.items() if re.fullmatch(f"test_({names})", case.name)), None
    )


def test_the_docs_list_the_exceptions():
    page = (ROOT / "docs" / "reference" / "onnx-operators.md").read_text(encoding="utf-8")
    listed = {title: int(count) for title, count in re.findall(r"^\| ([^|]+) \| (\d+) \|", page, re.MULTILINE)}
    assert listed == {title: [*map(exception_for, cases())].count(title) for title in EXCEPTIONS}


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests(share, subtests):
    assert len(cases()) > 1000
    for case in cases()[len(cases()) * share // SHARES : len(cases()) * (share + 1) // SHARES]:
        with subtests.test(case.name):
            if title := exception_for(case):
                _, error, changed = EXCEPTIONS[title]
                if error:
                    with pytest.raises(error):
                        check(case)
                if changed:
                    check(changed(case))
            else:
                check(case)
