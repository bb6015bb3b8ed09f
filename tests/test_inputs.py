"""Conversions and the choice of profile, which need no GPU."""

import sys

import trtsafe
from trtsafe.runtime import dtypes, inputs, tensorrt
from trtsafe.runtime.signature import Signature, TensorSpec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

torch = pytest.importorskip("torch")
NUMBERS = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]


def spec(dtype, shape=(-1,)):
    return TensorSpec("x", dtype, shape, dtype)


@given(arrays.arrays(st.sampled_from(NUMBERS), st.integers(0, 3)), st.sampled_from(NUMBERS), st.booleans())
def test_a_conversion_is_refused_exactly_when_it_would_change_kind_or_not_fit(array, target, as_tensor):
    with np.errstate(all="ignore"):
        expected = array.astype(target)
    kinds = {np.dtype(it).kind.replace("u", "i") for it in (array.dtype, target)}
    fits = (np.isfinite(expected) == np.isfinite(array)).all() if "f" in kinds else expected.tolist() == array.tolist()

    def convert():
        if as_tensor:
            return inputs.as_tensor(spec(target), torch.tensor(array), 0).numpy()
        return inputs.as_array(spec(target), array)

    if len(kinds) == 1 and fits:
        assert convert().dtype == target
        np.testing.assert_allclose(convert(), expected, rtol=1e-3)
    else:
        with pytest.raises(trtsafe.InputError, match=f"'x' is {array.dtype}.*{target}"):
            convert()


def test_every_dtype_of_the_installed_tensorrt_has_a_carrier():
    for dtype in tensorrt.bindings().DataType.__members__.values():
        name = dtypes.from_tensorrt(dtype)
        if name == "float8_e8m0fnu" and sys.version_info < (3, 9):  # the last ml_dtypes for it predates this type
            with pytest.raises(trtsafe.EngineError, match="ml_dtypes"):
                dtypes.for_numpy(name)
            continue
        carrier = np.zeros(dtypes.carried_shape(name, (3, 8)), dtypes.for_numpy(name))
        assert carrier.nbytes == dtypes.byte_size(name, (3, 8)) == 24 * (dtype.itemsize or 1)
        assert inputs.shapes_of([spec(name)], [inputs.as_array(spec(name), carrier)]) == [(3, 8)]


def test_floats_convert_to_and_from_bfloat16():
    narrow = inputs.as_array(spec("bfloat16"), np.float32([1.5, -2]))
    assert (narrow.dtype.name, inputs.as_array(spec("float32"), narrow).tolist()) == ("bfloat16", [1.5, -2])
    with pytest.raises(trtsafe.InputError, match="does not fit"):
        inputs.as_array(spec("float8_e4m3fn"), np.float32([1000]))


def test_of_the_profiles_that_fit_the_nearest_is_chosen():
    profiles = ({"x": ((1,), (2,), (64,))}, {"x": ((8,), (60,), (99,))})
    signature = Signature((spec("float32"),), (), profiles, True)
    assert [signature.choose_profile([(size,)], {}) for size in (1, 10, 50, 99)] == [0, 0, 1, 1]
