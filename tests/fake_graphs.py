"""A CPU fake of CUDA graphs. It records operators with their tensors, and a replay reruns them on the same memory."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a tensor's value"
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result


@torch.no_grad()
def _replay_calls(calls):
    with torch.autocast("cpu", enabled=False):
        for operator, args, kwargs, recorded in calls:
            for destination, source in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(destination, torch.Tensor) and destination.data_ptr() != source.data_ptr():
                    destination.copy_(source)


class FakeRecorder:
    """Replaces `cuda_graphs.CudaRecorder`."""

    replay_count = 0
    warm_up = forbid_synchronization = staticmethod(nullcontext)

    def __init__(self, device):
        pass

    def capture_function(self, function):
        with _Trace() as trace:
            result = function()
        return partial(self.replay_graph, trace.calls), result

    def replay_graph(self, calls):
        FakeRecorder.replay_count += 1
        _replay_calls(calls)
