"""Stand-ins for a GPU that run on the CPU. `make gpu-check` imports them too, so they need no development tools."""

import copy
import gc
import weakref
from contextlib import ExitStack

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from padlight import StaticStrategy
from padlight.batching.padding.real_rows import real_rows
from padlight.runtimes import cuda
from padlight.runtimes.host_operators import host_operator, upload_constants
from padlight.tracing import trace
from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec

aten = torch.ops.aten


def memory_of(tree):
    return {StorageWeakRef(each.untyped_storage()) for each in tree_flatten(tree)[0] if torch.is_tensor(each)}


class _Waits(TorchDispatchMode):
    has_waited = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.has_waited |= func is aten._linalg_check_errors.default
        return func(*args, **(kwargs or {}))


class RecordedGraphs(TorchDispatchMode):
    """Behaves as a capture does: nothing runs, numbers and addresses are fixed, and host reads are errors."""

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.captured, self.replays, self.uploads = [], 0, 0
        self.outputs, self.alive = [], weakref.WeakSet()
        self.on_device, self.is_busy = set(), False  # For `Traffic`.

    def upload(self, parts):
        self.uploads += 1
        self.is_busy = True
        joined = torch.cat(parts)
        self.is_busy = False
        self.on_device |= memory_of(joined)
        return joined

    def has_work(self):
        return True

    def free_bytes(self):
        return 1 << 30

    def warm_up(self, work):
        with _Waits() as waits:
            return work(), waits.has_waited

    def capture(self, work):
        calls, self.before = [], {}
        self.captured.append(calls)
        try:
            with self:
                outputs = work()
        finally:
            for tensor, value in reversed(self.before.values()):
                tensor.copy_(value)
        self.on_device |= memory_of([call[1:] for call in calls])
        self.outputs += [weakref.ref(each) for each in outputs if each.is_floating_point()]

        def replay():
            self.replays += 1
            self.is_busy = True
            for output in (each() for each in self.outputs):  # All graphs share their memory.
                if output is not None:
                    output.data.fill_(torch.nan)
            for func, args, kwargs, result in calls:
                for old, new in zip(tree_flatten(result)[0], tree_flatten(func(*args, **kwargs))[0]):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            self.is_busy = False

        self.alive.add(replay)
        return replay, outputs

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not aten._local_scalar_dense.default, "a host read during capture"
        assert not gc.isenabled(), "the collector could destroy a graph during the capture"
        if func is aten._linalg_check_errors.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for argument, value in zip(func._schema.arguments, args):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_flatten(value)[0]:
                    self.before.setdefault(id(tensor), (tensor, tensor.clone()))
        result = None if func.overloadpacket is aten._assert_async else func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self.captured[-1].append((func, args, kwargs or {}, result))
        return result

    def holds_update(self):
        return [
            any("_fused_" in str(func) or "_foreach_sub_" in str(func) for func, *_ in calls) for calls in self.captured
        ]


class OnRecordedGraphs(StaticStrategy):
    def make_runtime(self):
        self.graphs = RecordedGraphs()
        return cuda.CudaRuntime(False, self.graphs)


class Traffic(TorchDispatchMode):
    """Notes the operators that would start work on a GPU outside a replay, and those that would wait for it.

    A tensor counts as the GPU's if it is a weight, an upload, in a capture, or was computed from one of those
    while this mode was on.
    """

    def __init__(self, graphs, module):
        super().__init__()
        self.graphs, self.launches, self.reads, self.modes = graphs, [], [], ExitStack()
        graphs.on_device |= memory_of(list(module.state_dict().values()))

    def start(self):
        self.modes.enter_context(self)
        self.modes.enter_context(_Downloads(self))
        return self

    def stop(self):
        self.modes.close()

    def touches_device(self, tree):
        return not self.graphs.is_busy and not memory_of(tree).isdisjoint(self.graphs.on_device)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and self.touches_device((args, kwargs)):
            self.graphs.on_device |= memory_of(result)
            is_gather = func is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
            has_known_size = is_gather or (kwargs or {}).get("output_size") is not None
            if not has_known_size and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
                func.tags
            ):
                self.reads.append(func.__name__)
            elif not func.is_view and "empty" not in func.__name__ and func is not aten._unsafe_view.default:
                self.launches.append(func.__name__)
        return result


class _Downloads(TorchFunctionMode):
    """On a CPU these reach no operator."""

    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.cpu, torch.Tensor.tolist) and self.traffic.touches_device(args):
            self.traffic.reads.append(func.__name__)
            args = [torch.from_numpy(args[0].detach().to("cpu").numpy().copy())]
        return func(*args, **(kwargs or {}))


def host_work_on_meta(model, batch):
    """The operator that would keep ``model(batch)`` from being captured, with the meta device in place of a GPU."""
    model, meta, settings = copy.deepcopy(model), torch.device("meta"), trace.TraceSettings(stock_ties=False)
    spec, inputs = StepSpec(model, model), inputs_from(real_rows(batch))
    trace.materialize(spec, inputs.batch)
    hints = trace.trace_step(spec, inputs, settings).hints  # Meta tensors have no values to take them from.
    model.to(meta)
    inputs = inputs.with_tensors([each.to(meta) for each in inputs.tensors])
    with torch.no_grad():
        traced = trace._traced(spec, inputs, settings, None, hints)
    upload_constants(traced.graph, meta)
    return host_operator(traced.graph, meta, traced.state())
