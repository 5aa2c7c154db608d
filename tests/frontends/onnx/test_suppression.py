"""NonMaxSuppression, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontends.onnx.models import assert_like_the_runtime, model, node

pytestmark = pytest.mark.further


@pytest.mark.parametrize(
    ("inputs", "is_centred"),
    [("boxes,scores,most,overlap,least", 0), ("boxes,scores,all,overlap", 1), ("boxes,scores", 0)],
)
def test_batches_and_classes_of_any_size(inputs, is_centred):
    def feeds(batches, n):
        rng = np.random.default_rng(n)
        return {"boxes": rng.random((batches, n, 4), "f4") * 50, "scores": rng.random((batches, 3, n), "f4")}

    declared = {"boxes": ("f4", ["b", "n", 4]), "scores": ("f4", ["b", 3, "n"])}
    constants = {"most": [7], "all": [2**63 - 1], "overlap": np.float32([0.4]), "least": np.float32([0.6])}
    built = model([node("NonMaxSuppression", inputs, center_point_box=is_centred)], declared, constants)
    assert assert_like_the_runtime(built, feeds(2, 300), feeds(1, 1), feeds(3, 20)).program
