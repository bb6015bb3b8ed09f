"""torch's own operator samples as a differential test: an engine is built on one set of values, and run on others.

`python tests/builder/operators.py [PATTERN ...]` prints a verdict for each operator, and then the counts. Without a
GPU, the graph that TensorRT got runs on the CPU in the engine's place. With `--precisions`, it tells instead whether
each builds in fp16 and bf16 too. With `--types`, it tries the pointwise ones on half and on mixed types.
"""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from unittest import mock

import trtsafe
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.plan import planner
from trtsafe.runtime.results import unpack

import numpy as np
import torch
from torch.utils import _pytree as pytree

DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"
SAMPLES_EACH = 2
# torch does not say which of several equal values these pick, or which of several writes to one place wins.
NO_TIES = ("argmax", "argmin", "argsort", "sort", "topk", "kthvalue", "mode", "median", "nanmedian", "cummax", "cummin")
NO_TIES += ("max.reduction_with_dim", "min.reduction_with_dim", "masked.arg*", "nn.functional.*max_pool*")
NO_REPEATED_INDICES = ("scatter", "index_copy", "index_put", "put", "nn.functional.max_unpool*")
UNINITIALIZED = ("*empty*", "resize*")


ALSO_POINTWISE = (
    "clamp",
    "addcmul",
    "addcdiv",
    "lerp",
    "where",
    "masked_fill",
    "cat",
    "stack",
    "nn.functional.threshold",
)
# For a sample's first float tensor, and for its others: a type, or a Python number in the tensor's place.
TYPES = {
    "half": (torch.half, torch.half),
    "integers": (torch.int64, torch.int64),
    "integers and floats": (torch.int64, torch.float32),
    "floats and integers": (torch.float32, torch.int64),
    "half and floats": (torch.half, torch.float32),
    "bools and floats": (torch.bool, torch.float32),
    "integers and a number": (torch.int64, 0.6),
    "half and a number": (torch.half, 0.6),
}


@lru_cache(maxsize=None)
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in op_db}
    return {name: info for name, info in named.items() if not matches(name, UNINITIALIZED)}


def pointwise():
    kinds = ("UnaryUfuncInfo", "BinaryUfuncInfo")
    return [name for name, info in operators().items() if type(info).__name__ in kinds or name in ALSO_POINTWISE]


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Sample(torch.nn.Module):
    """One of torch's samples, as a function of its tensors."""

    def __init__(self, info, sample):
        super().__init__()
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        tensors = [self.leaves[place] for place in self.places]
        self.examples = lambda: [tensor.to_dense().contiguous() for tensor in tensors]  # out of the module's state
        self.leaves = [None if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        self.operator = lambda *args, **kwargs: info.op(*args, **kwargs)

    def retype(self, first, others):
        """Returns whether that has made a difference beyond the first tensor's."""
        tensors = dict(zip(self.places, self.examples()))
        floats = [place for place, tensor in tensors.items() if tensor.is_floating_point()]
        for place, kind in zip(floats, (first, *[others] * len(floats))):
            if isinstance(kind, float):
                self.leaves[place] = kind
                del tensors[place]
            else:
                tensors[place] = tensors[place] > 0 if kind is torch.bool else tensors[place].to(kind)
        self.places, self.examples = list(tensors), lambda: [tensor.clone() for tensor in tensors.values()]
        return len(floats) > 1

    def forward(self, *tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors):
            leaves[place] = tensor.clone()
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [leaf for leaf in pytree.tree_leaves(self.operator(*args, **kwargs)) if torch.is_tensor(leaf)]


def samples_of(info, dtype):
    """Those with the most values, of the first hundred."""
    torch.manual_seed(0)
    models = [Sample(info, sample) for sample, _ in zip(info.sample_inputs("cpu", dtype), range(100))]
    models = [model for model in models if model.places and all(tensor.numel() for tensor in model.examples())]
    models.sort(key=lambda model: -min(model.examples()[0].numel(), 20))
    return models[:: max(len(models) // 3, 1)][:SAMPLES_EACH]


def other_values(name, tensors):
    """Yields each kind of values with such inputs."""
    rng = torch.Generator().manual_seed(1)

    def shuffled(tensor):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=rng)].view(tensor.shape)

    def repeated(tensor):
        if matches(name, NO_TIES if tensor.is_floating_point() else (*NO_TIES, *NO_REPEATED_INDICES)):
            return tensor
        return tensor.flatten()[torch.randint(min(2, tensor.numel()), tensor.shape, generator=rng)]

    def each(floats, integers=lambda tensor: tensor):
        changes = (floats if tensor.is_floating_point() else integers for tensor in tensors)
        return [~tensor if tensor.dtype == torch.bool else change(tensor) for change, tensor in zip(changes, tensors)]

    yield "other", each(lambda tensor: shuffled(tensor) * 0.9)
    yield "repeated", [repeated(tensor) for tensor in tensors]
    yield "negative", each(torch.neg)
    yield "negative indices", each(torch.clone, lambda tensor: -1 - tensor)
    yield "large", each(lambda tensor: tensor * 30)
    yield "huge", each(lambda tensor: tensor * 1e6)
    yield "large integers", each(torch.clone, lambda tensor: tensor * 92821)
    yield "one large", [tensors[0] * (1 if tensors[0].dtype == torch.bool else 92821), *tensors[1:]]
    yield "tiny", each(lambda tensor: tensor * 1e-6)
    if not matches(name, NO_TIES):
        yield "tenths", each(lambda tensor: tensor.round() / 10)
        yield "zero", each(torch.zeros_like)


def difference(got, expected):
    """Where torch itself gives NaN or infinity, the values are outside the operator's domain."""
    got, expected = np.asarray(got), expected.detach().cpu()
    is_bf16 = expected.dtype == torch.bfloat16
    expected = (expected.float() if is_bf16 else expected).numpy()
    if got.shape != expected.shape:
        return f"the shape is {got.shape}, not {expected.shape}"
    if got.dtype != expected.dtype and not is_bf16:
        return f"the type is {got.dtype}, not {expected.dtype}"
    if expected.dtype.kind != "f":
        return f"{np.sum(got != expected)} of {got.size} values differ" if np.any(got != expected) else None
    defined = np.isfinite(expected)
    got, expected = got[defined].astype(float), expected[defined].astype(float)
    error, size = np.linalg.norm(got - expected), np.linalg.norm(expected)
    return None if error <= 5e-3 * size + 1e-5 * expected.size**0.5 else f"off by {error:.3g} in {size:.3g}"


def is_well_conditioned(model, tensors, expected):
    """Whether torch agrees with itself in float64, so that nothing has overflowed or cancelled."""
    with suppress(Exception):
        wide = model(*(tensor.double() if tensor.dtype == tensors[0].dtype else tensor for tensor in tensors))
        pairs = ((ours.detach().double().numpy(), theirs.double()) for ours, theirs in zip(wide, expected))
        return not any(difference(*pair) for pair in pairs)
    return True


def runner_for(model):
    graphs, real = [], planner.make_plan
    with mock.patch.object(planner, "make_plan", lambda graph, *rest: graphs.append(graph) or real(graph, *rest)):
        examples = [tensor.to(DEVICE) for tensor in model.examples()]
        engine = trtsafe.build(model, examples, optimization_level=0, cache=False)
    return (lambda arrays: unpack(engine(*arrays))) if trtsafe.has_gpu() else Evaluator(graphs[0])


def precisions_that_fail(name):
    """Those of fp16 and bf16 in which TensorRT does not build an operator that it builds in fp32, with the reasons."""
    info, failures = operators()[name], {}
    as_after_a_layer = mock.patch("trtsafe.builder.onnx.autocast.nodes_in_fp32", lambda _: set())
    with warnings.catch_warnings(), as_after_a_layer:
        warnings.simplefilter("ignore")
        for model in samples_of(info, torch.float32)[:1] if torch.float32 in info.supported_dtypes("cpu") else ():
            for precision in ("fp32", "fp16", "bf16"):
                try:
                    trtsafe.build(model, model.examples(), precision=precision, check=False, cache=False)
                except trtsafe.BuildError as error:
                    if precision == "fp32":
                        return None
                    failures[precision] = " ".join(str(error).split())[:200]
            return failures
    return None


def retyped_samples(info, types):
    """One that torch takes in these types, if those are not the same to it as others that are tried."""
    for model in samples_of(info, torch.float32) if torch.float32 in info.supported_dtypes("cpu") else ():
        with suppress(Exception):
            if (model.retype(*TYPES[types]) or types in ("half", "integers")) and model(*model.examples()):
                return [model]
    return []


def verdict(name, dtype=None, types=None):
    """ "right", "refused", "wrong" or "untried", with the reason. An operator is right if any sample builds."""
    info = operators()[name]
    kinds = [dtype] if dtype else [torch.float32, torch.int64, torch.bool]
    dtype = next((kind for kind in kinds if kind in info.supported_dtypes("cpu")), None)
    outcome = "untried", ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model in retyped_samples(info, types) if types else samples_of(info, dtype) if dtype else ():
            try:
                run = runner_for(model)
            except trtsafe.BuildError as error:
                outcome = outcome if outcome[0] == "right" else ("refused", " ".join(str(error).split())[:200])
                continue
            outcome = "right", ""
            for kind, tensors in other_values(name, model.examples()):
                if types and not all(tensor.isfinite().all() for tensor in tensors):  # they do not fit a half
                    continue
                try:
                    expected = model(*tensors)
                except Exception:  # they are no inputs of this operator
                    continue
                try:
                    results = run([tensor.numpy() for tensor in tensors])
                except Exception:  # which is no silent error
                    continue
                for fault in filter(None, map(difference, results, expected)):
                    if is_well_conditioned(model, tensors, expected):
                        return "wrong", f"on {kind} values, {fault}"
    return outcome


if __name__ == "__main__":
    counts = Counter()
    patterns = [argument for argument in sys.argv[1:] if not argument.startswith("--")] or ["*"]
    with_types = "--types" in sys.argv
    for name in (name for name in (pointwise() if with_types else operators()) if matches(name, patterns)):
        for types in TYPES if with_types else [None]:
            if "--precisions" in sys.argv:
                reason = precisions_that_fail(name)
                state = "untried" if reason is None else "fails" if reason else "builds"
            else:
                state, reason = verdict(name, types=types)
            counts[state] += 1
            print(name, f"on {types}:" if types else "", state, reason, flush=True)
    print(dict(counts))
