"""Small engines for the runner's tests.

`python tests/gpu/zoo.py FOLDER` saves them as version-compatible plans. With TRTSAFE_TEST_PLANS=FOLDER the tests
load those, which lets them run on a lean runtime that cannot build.
"""

import os
import sys
from functools import lru_cache
from pathlib import Path

import trtsafe

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import onnx_model

PREBUILT = os.environ.get("TRTSAFE_TEST_PLANS")
WEIGHT = np.random.default_rng(0).standard_normal((64, 16), np.float32) / 8


def dense(x):
    return np.maximum(np.asarray(x.cpu() if hasattr(x, "cpu") else x, np.float32) @ WEIGHT, 0)


def _unshared(network, config):
    """As trtexec and torch2trt build with TensorRT 8: one context for each profile."""
    from trtsafe.runtime.tensorrt import bindings

    feature = getattr(bindings().PreviewFeature, "PROFILE_SHARING_0806", None)
    if feature is not None:
        config.set_preview_feature(feature, False)


_DENSE = "g (float[{0},64] x) => (float[{0},16] y) {{ t = MatMul(x, w) y = Relu(t) }}"
_TWO_PROFILES = [{"x": ((1, 64), (4, 64), (8, 64))}, {"x": ((16, 64), (32, 64), (200, 64))}]
_ANY = ((0,), (4,), (1 << 22,))
MODELS = {
    "static": (_DENSE.format(1), {}),
    "dynamic": (_DENSE.format("N"), {"shapes": {"x": ((1, 64), (4, 64), (1 << 16, 64))}}),
    "profiles": (_DENSE.format("N"), {"shapes": _TWO_PROFILES}),
    "unshared": (_DENSE.format("N"), {"shapes": _TWO_PROFILES, "hook": _unshared}),
    "negate": ("g (float[N] x) => (float[N] y) { y = Neg(x) }", {"shapes": {"x": _ANY}}),
    "pair": (
        "g (float[N] a, float[M] b) => (float[N] total, float[N] gap) { gap = Sub(a, b) total = Add(gap, b) }",
        {"shapes": {"a": ((2,), (4,), (64,)), "b": ((2,), (4,), (64,))}},
    ),
    "scalar": ("g (float x, float[3] v) => (float y, float[3] z) { y = Neg(x) z = Mul(v, x) }", {}),
    "int32": ("g (int32[4] x) => (int32[4] y) { y = Add(x, x) }", {}),
    "tokens": (
        "g (int32[3] a, float[3] x, int32[2,3] b) => (float[2,3] y) { s = Sub(b, a) f = Cast<to=1>(s) y = Mul(f, x) }",
        {},
    ),
    "int64": ("g (int64[4] x) => (int64[4] y) { y = Add(x, x) }", {}),
    "float16": ("g (float16[4] x) => (float16[4] y) { y = Add(x, x) }", {}),
    "bool": ("g (bool[4] x) => (bool[4] y) { y = Not(x) }", {}),
    "uint8": ("g (uint8[4] x) => (uint8[4] y) { f = Cast<to=1>(x) d = Add(f, f) y = Cast<to=2>(d) }", {}),
    "nonzero": (
        "g (float[N] x) => (int64[1,K] found) { found = NonZero(x) }",
        {"shapes": {"x": ((1,), (8,), (4096,))}},
    ),
    "nms": (
        """g (float[1,4,4] boxes, float[1,1,4] scores) => (int64[K,3] kept) {
            most = Constant<value=int64[1]{4}>() overlap = Constant<value=float[1]{0.5}>()
            kept = NonMaxSuppression(boxes, scores, most, overlap) }""",
        {},
    ),
    "reshape": (
        "g (float[1] x, int64[2] size) => (float[A,B] y) { y = Expand(x, size) }",
        {"shapes": {"size": ((1, 1), (2, 2), (8, 8))}},
    ),
    "loop": (
        """g (float[1] x) => (float[1] y) {
            go = Constant<value=bool{1}>()
            y = Loop("", go, x) <body = step(int64 i, bool c, float[1] v) => (bool more, float[1] w) {
                w = Add(v, v) limit = Constant<value=float{100}>()
                top = ReduceMax<keepdims=0>(w) more = Less(top, limit)
            }> }""",
        {},
    ),
}


def _build(name, **extra):
    text, options = MODELS[name]
    model = onnx_model(text, **({"w": WEIGHT} if "MatMul" in text else {}))
    return trtsafe.build(model, optimization_level=0, **options, **extra).plan


@lru_cache(maxsize=None)
def plan(name):
    return Path(PREBUILT, name).read_bytes() if PREBUILT else _build(name)


def load(name, **options):
    return trtsafe.load(plan(name), allow_host_code=bool(PREBUILT), **options)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for each in MODELS:
        try:
            Path(sys.argv[1], each).write_bytes(_build(each, version_compatible=True))
        except trtsafe.BuildError as error:
            print(f"{each}: {error}")
