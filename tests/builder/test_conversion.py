"""torch2trt's interface, as far as it goes without a GPU."""

import inspect
import io
import pickle

import trtsafe
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.torch2trt import (
    Flattener,
    FolderDataset,
    ListDataset,
    TensorBatchDataset,
    TRTModule,
    torch2trt,
)

import models
import pytest
import torch

X = torch.randn(1, 256)


def test_the_arguments_are_torch2trts_in_its_order():
    parameters = inspect.signature(torch2trt).parameters
    assert " ".join(parameters) == (
        "module inputs input_names output_names log_level fp16_mode max_workspace_size strict_type_constraints "
        "keep_network int8_mode int8_calib_dataset int8_calib_algorithm use_onnx default_device_type dla_core "
        "gpu_fallback device_types min_shapes max_shapes opt_shapes onnx_opset max_batch_size avg_timing_iterations "
        "kwargs"
    )
    assert (parameters["max_workspace_size"].default, parameters["keep_network"].default) == (1 << 25, True)


def test_a_checkpoint_has_torch2trts_form_also_when_nested():
    converted, file = torch2trt(models.mlp(), [X], fp16_mode=True), io.BytesIO()
    torch.save(torch.nn.Sequential(converted).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert dict(state) == {
        "0.engine": bytearray(converted.runner.plan),
        "0.input_names": ["input_0"],
        "0.output_names": ["output_0"],
        "0.input_flattener": {"schema": [0], "size": 1},
        "0.output_flattener": {"schema": 0, "size": 1},
    }
    larger = torch.nn.Sequential(TRTModule())
    larger.load_state_dict(state)
    assert larger.state_dict() == state == pickle.loads(pickle.dumps(larger)).state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"engine"'):
        TRTModule().load_state_dict({})
    with pytest.raises(trtsafe.EngineError, match="no engine yet"):
        TRTModule()(X)


def test_tensors_are_numbered_by_sorted_key(compiles):
    model, arguments = models.Nested(), [torch.randn(2, 3), {"b": [torch.randn(2, 3)], "a": torch.randn(2, 3)}, 2.0]
    converted = torch2trt(model, arguments)
    assert converted.input_flattener.schema == [0, {"a": 1, "b": [2]}, None]
    results = Evaluator(compiles[0])([it.numpy() for it in converted.input_flattener.flatten(arguments)])
    torch.testing.assert_close(
        converted.output_flattener.unflatten(list(map(torch.tensor, results))), model(*arguments)
    )


@pytest.mark.parametrize("kind", ["list", "folder"])
def test_a_dataset_gives_the_ranges(kind, tmp_path):
    model, dataset = models.mlp(), ListDataset() if kind == "list" else FolderDataset(tmp_path / "[data]")
    with dataset.record(model):
        for count in (3, 9, 2):
            model(torch.randn(count, 256))
    model(X)
    assert (len(dataset), dataset.infer_dynamic_axes()) == (3, ([0],))
    assert torch2trt(model, dataset).runner.profiles == ({"input_0": ((2, 256), (3, 256), (9, 256))},)


def test_shape_arguments_names_and_the_kept_network():
    options = {"min_shapes": [(1, 256)], "opt_shapes": [(2, 256)], "max_shapes": [(4, 256)], "max_batch_size": 6}
    for _ in range(2):  # the second comes from the cache
        converted = torch2trt(models.mlp(), [X], ["x"], ["y"], **options)
        assert converted.runner.profiles == ({"x": ((1, 256), (2, 256), (6, 256))},)
        assert converted.network.get_output(0).name == "y"
    assert not hasattr(torch2trt(models.mlp(), [X], keep_network=False), "network")


def test_int8_from_a_batch_dataset(typed, compiles):
    dataset = TensorBatchDataset([torch.randn(3, 256)])
    dataset.insert([torch.randn(2, 256)])
    assert len(list(dataset)) == 5
    torch2trt(models.mlp(), [X], int8_mode=True, int8_calib_dataset=dataset)
    assert compiles[0].is_quantized()


def test_what_cannot_be_honoured_raises():
    for options in (
        {"device_types": {torch.nn.ReLU: 1}},
        {"int8_mode": True, "int8_calib_algorithm": 0},
    ):
        with pytest.raises(trtsafe.BuildError, match=list(options)[-1]):
            torch2trt(models.mlp(), [X], **options)
    with pytest.raises(trtsafe.EngineError, match="takes a torch2trt TRTModule"):
        trtsafe.wrap(models.mlp())
    with pytest.raises(trtsafe.InputError, match="nested"):
        Flattener.from_value([X, X]).flatten([X, X, X])
