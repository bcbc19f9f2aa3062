"""A simulated accelerator, for checking the GPU code paths without a GPU.

Its tensors report the meta device but wrap CPU tensors. Unlike fake tensors they have values, so
data-dependent code runs. `Accelerator` rejects mixed devices as CUDA does, and records operators,
kernel launches and host synchronizations.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from otvm_cli.inference import predictor
from otvm_cli.inference.transfer import download_images

DEVICE = torch.device("meta")
TRANSFERS = {"to", "_to_copy", "copy"}
INDEXING = {"index", "index_put", "_index_put_impl"}
SYNCHRONIZING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "bincount", "equal"}
PRODUCTS = {"conv2d", "conv_transpose2d", "linear", "matmul", "scaled_dot_product_attention"}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}


class MixedDevicesError(AssertionError):
    pass


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(),
                dtype=values.dtype, device=DEVICE,
            )  # fmt: skip
        tensor.host_values = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        raise RuntimeError(f"{operator} ran outside of Accelerator.activate")

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"


def is_on_device(value):
    return isinstance(value, DeviceTensor)


def move_to_host(value):
    if isinstance(value, torch.device) and value == DEVICE:
        return torch.device("cpu")
    return value.host_values if is_on_device(value) else value


def run_on_host(operator, name, arguments, options):
    """Products run in float32, because most CPUs emulate the 16-bit ones slowly."""
    if name not in PRODUCTS:
        return operator(*arguments, **options)
    dtypes = {x.dtype for x in arguments if isinstance(x, torch.Tensor)}
    assert len(dtypes) == 1, f"{name} at {get_caller()} mixes {dtypes}"
    return operator(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **options).to(
        *dtypes
    )


def get_caller():
    """Return `FILE:LINE` of the innermost frame in the package."""
    frame = sys._getframe()
    while frame.f_back and "otvm_cli" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Accelerator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = {}  # (name, dtype) to the first caller
        self.launches, self.synchronizations = Counter(), Counter()  # by caller
        self.replay_count = 0
        self._is_in_graph = self._is_downloading = False

    @contextmanager
    def activate(self):
        with ExitStack() as stack:
            # Autocast rejects the meta device, and would not apply to it.
            stack.enter_context(patch("torch.autocast", lambda *_, **__: nullcontext()))
            stack.enter_context(patch.object(predictor, "download_images", self._download_images))
            stack.enter_context(_HostDataMode(self))
            yield stack.enter_context(self)

    def _download_images(self, *images):
        """On CUDA, `download_images` waits once for all of its copies."""
        self.count_synchronization()
        with patch.object(self, "_is_downloading", True):
            return download_images(*images)

    def move_module(self, module):
        for child in module.modules():
            for name, parameter in child.named_parameters(recurse=False):
                moved = DeviceTensor(parameter.detach())
                child._parameters[name] = moved.requires_grad_(parameter.requires_grad)
            for name, buffer in child.named_buffers(recurse=False):
                child._buffers[name] = DeviceTensor(buffer)
        return module

    def record_graph(self, function):
        """Act as a CUDA graph: outputs are invalid until a replay, which reuses their memory."""

        def run_function():
            with patch.object(self, "_is_in_graph", True):
                return function()

        outputs = tree_map_only(torch.Tensor, torch.zeros_like, run_function())

        def replay():
            self.replay_count += 1
            for buffer, value in zip(
                tree_leaves(outputs), tree_leaves(run_function()), strict=True
            ):
                if is_on_device(buffer):
                    buffer.host_values.copy_(value.host_values)

        return outputs, replay

    def reset_counts(self):
        self.launches.clear()
        self.synchronizations.clear()
        self.replay_count = 0

    def count_synchronization(self):
        assert not self._is_in_graph, f"{get_caller()} synchronizes inside a graph"
        self.synchronizations[get_caller()] += 1

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        leaves = tree_leaves((arguments, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        devices = [x for x in leaves if isinstance(x, torch.device)]
        if not any(map(is_on_device, tensors)) and DEVICE not in devices:
            return operator(*arguments, **options)
        name = operator.overloadpacket.__name__.removesuffix("_")
        host_arguments, host_options = tree_map(move_to_host, (arguments, options))
        result = run_on_host(operator, name, host_arguments, host_options)

        on_device = devices[0] == DEVICE if devices else True
        if name in TRANSFERS and not devices:
            on_device = is_on_device(tensors[0 if name == "copy" else -1])
        self._check_devices(name, arguments, tensors)
        is_transfer = name in TRANSFERS and any(is_on_device(x) != on_device for x in tensors)
        self._record_operator(operator, name, arguments, tensors, result, is_transfer, on_device)
        inputs = {id(x.host_values): x for x in tensors if is_on_device(x)}

        def wrap_output(output):
            if is_transfer and name != "copy":
                output = output.clone()
            if not on_device:
                return output
            return inputs[id(output)] if id(output) in inputs else DeviceTensor(output)

        return tree_map_only(torch.Tensor, wrap_output, result)

    def _check_devices(self, name, arguments, tensors):
        """As on CUDA, a host tensor is allowed as a scalar, an index or the source of a copy."""
        host_tensors = [x for x in tensors if not is_on_device(x) and x.ndim]
        assert not (host_tensors and self._is_in_graph), f"{get_caller()} uploads inside a graph"
        if name in INDEXING and is_on_device(arguments[0]):
            host_tensors = [x for x in host_tensors if not any(x is i for i in arguments[1])]
        if host_tensors and name not in TRANSFERS:
            raise MixedDevicesError(f"{name} at {get_caller()} has a host tensor")

    def _record_operator(self, operator, name, arguments, tensors, result, is_transfer, on_device):
        is_download = is_transfer and not on_device
        has_mask = name in INDEXING and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if name in SYNCHRONIZING or has_mask or (is_download and not self._is_downloading):
            self.count_synchronization()
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        storages = {move_to_host(x).untyped_storage().data_ptr() for x in tensors}
        is_view = all(x.untyped_storage().data_ptr() in storages for x in outputs)
        if name in ALLOCATIONS or (is_view and not (operator._schema.is_mutable or is_transfer)):
            return
        if not self._is_in_graph:
            self.launches[get_caller()] += 1
        if name == "where":
            tensors = tensors[1:]
        self.operators.setdefault((name, (tensors or outputs)[0].dtype), get_caller())


class _HostDataMode(TorchFunctionMode):
    """Handles the calls that move data between Python and a tensor without an operator."""

    def __init__(self, accelerator):
        super().__init__()
        self._accelerator = accelerator

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.tensor and options.get("device") == DEVICE:
            return torch.tensor(*arguments, **options | {"device": "cpu"}).to(DEVICE)
        if arguments and is_on_device(tensor := arguments[0]):
            if function is torch.Tensor.tolist:
                self._accelerator.count_synchronization()
                return tensor.host_values.tolist()
            if function is torch.Tensor.numpy:
                raise MixedDevicesError(f"{get_caller()} converts a device tensor to NumPy")
            if function is torch.Tensor.new_tensor:
                return tensor.host_values.new_tensor(*arguments[1:], **options).to(DEVICE)
            if function is torch.Tensor.__getitem__ and isinstance(arguments[1], list):
                return tensor[torch.tensor(arguments[1])]
        return function(*arguments, **options)
