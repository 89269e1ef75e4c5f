"""A stand-in for CUDA graph capture that runs on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from padlight import StaticStrategy
from padlight.runtimes import cuda


class RecordedGraphs(TorchDispatchMode):
    """Behaves as a capture does: nothing runs, numbers and addresses are fixed, and host reads are errors."""

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.captured, self.replays, self.uploads = [], 0, 0

    def upload(self, parts):
        self.uploads += 1
        return torch.cat(parts)

    def free_bytes(self):
        return 1 << 30

    def warm_up(self, work):
        return work()

    def capture(self, work):
        calls, self.before = [], {}
        self.captured.append(calls)
        with self:
            outputs = work()
        for tensor, value in reversed(self.before.values()):
            tensor.copy_(value)

        def replay():
            self.replays += 1
            for func, args, kwargs, result in calls:
                for old, new in zip(tree_flatten(result)[0], tree_flatten(func(*args, **kwargs))[0]):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay, outputs

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a host read during capture"
        for argument, value in zip(func._schema.arguments, args):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_flatten(value)[0]:
                    self.before.setdefault(id(tensor), (tensor, tensor.clone()))
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            self.captured[-1].append((func, args, kwargs or {}, result))
        return result

    def holds_update(self):
        return [any("_fused_" in str(func) for func, *_ in calls) for calls in self.captured]


class OnRecordedGraphs(StaticStrategy):
    def make_runtime(self):
        self.graphs = RecordedGraphs()
        return cuda.CudaRuntime(False, self.graphs)
