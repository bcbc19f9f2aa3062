"""Replays a model's `@graph_capturable` methods as CUDA graphs, to avoid launch overhead."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

STEADY_CALLS = 4  # with the same shapes, before a capture is worth its cost
MAX_GRAPHS_PER_METHOD = 3  # each one keeps the memory of its intermediate tensors
MAX_COUNTED_SIGNATURES = 64
_LOCK = threading.RLock()  # a graph's buffers serve one call at a time, and so does capturing
_thread_state = threading.local()

# Captures a function. Returns its outputs, and a function that recomputes them in place.
Recorder = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]


def find_capturable_methods(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        for name in dir(type(module)):
            if getattr(getattr(type(module), name, None), "is_graph_capturable", False):
                yield module, name


def enable_graphs(model: nn.Module, record: Recorder) -> None:
    """Switch `model` to static shapes, and replay its capturable methods through `record`."""
    model.static_shapes = True  # type: ignore[assignment]
    for module, name in find_capturable_methods(model):
        setattr(module, name, _GraphedMethod(getattr(module, name), record))


def create_cuda_recorder(device: torch.device) -> Recorder:
    def record(function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        with torch.cuda.device(device):
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function()  # libraries allocate a stream's workspace on first use
            # NVENC may call CUDA from the writer threads during the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function()
        return outputs, graph.replay

    return record


class _Graph:
    """One capture of a method, with its own input and output buffers."""

    def __init__(self, method: Callable[..., Any], arguments: Any, record: Recorder) -> None:
        buffers = tree_map_only(Tensor, Tensor.clone, arguments)
        self._inputs = _select_tensors(tree_leaves(buffers))

        def call_method() -> Any:
            _thread_state.is_capturing = True
            try:
                return method(*buffers)
            finally:
                _thread_state.is_capturing = False

        outputs, self._replay = record(call_method)
        self._outputs, self._output_structure = tree_flatten(outputs)

    def replay(self, inputs: list[Tensor]) -> Any:
        """Return copies of the outputs, because the next replay overwrites the buffers."""
        _copy_tensors(self._inputs, inputs)
        self._replay()
        outputs = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in self._outputs]
        _copy_tensors(_select_tensors(outputs), _select_tensors(self._outputs))
        return tree_unflatten(outputs, self._output_structure)


class _GraphedMethod:
    """Keeps a graph for each of the most recently used signatures."""

    def __init__(self, method: Callable[..., Any], record: Recorder) -> None:
        self._method, self._record = method, record
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *arguments: Any) -> Any:
        if getattr(_thread_state, "is_capturing", False):  # this call is part of an outer graph
            return self._method(*arguments)
        leaves = tree_leaves(arguments)
        signature = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        # Buffers that were created in inference mode can only be written in it.
        with _LOCK, torch.inference_mode():
            if (graph := self._graphs.pop(signature, None)) is None:
                if not self._count_call(signature):
                    return self._method(*arguments)
                if len(self._graphs) >= MAX_GRAPHS_PER_METHOD:
                    del self._graphs[next(iter(self._graphs))]
                graph = _Graph(self._method, arguments, self._record)
            self._graphs[signature] = graph
            return graph.replay(_select_tensors(leaves))

    def _count_call(self, signature: Hashable) -> bool:
        """Return whether `signature` has reached `STEADY_CALLS` calls without a graph."""
        if len(self._call_counts) >= MAX_COUNTED_SIGNATURES:
            self._call_counts.clear()
        self._call_counts[signature] += 1
        if is_steady := self._call_counts[signature] >= STEADY_CALLS:
            del self._call_counts[signature]
        return is_steady


def _select_tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor)]


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch for all the tensors of a dtype whose strides match their target's."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if target.stride() == source.stride():
            groups[target.dtype].append((target, source))
        else:
            target.copy_(source)
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
