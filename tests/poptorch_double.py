"""A test double of the calls that padlight makes to PopTorch. It is no IPU, and knows nothing of operator support.

"Compiling" runs the model once on the meta device, where a host read or a CPU tensor fails. It then records the
operators of a run on the CPU, which each call replays on private weights, for each micro-batch.
"""

import contextlib
import copy
import enum
import inspect
import types
from collections import Counter

import torch
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

hardware = 16
calls, executors, parsers, scopes = Counter(), [], {}, []
_marked = []

OutputMode = enum.Enum("OutputMode", "All Final")
ReductionType = enum.Enum("ReductionType", "Sum Mean")
ICustomArgParser = type("ICustomArgParser", (), {})
registerCustomArgParser = parsers.__setitem__


def reset():
    for record in (calls, executors, parsers, scopes):
        record.clear()


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= hardware


def identity_loss(loss, reduction):
    _marked.append(loss.sum())
    return _marked[-1]


class Block:
    @staticmethod
    def start(user_id, ipu_id):
        scopes.append(ipu_id)


class NameScope:
    def __init__(self, name):
        self.name = name

    def __enter__(self):
        scopes.append(self.name)

    def __exit__(self, *exception):
        scopes.append(f"/{self.name}")


def _setter(name):
    def set_option(self, value):
        assert not self.frozen, "options are frozen once an executor has them"
        setattr(self, name, value)
        return self

    return set_option


class _Training:
    frozen, gradient_accumulation, reduction = False, 1, ReductionType.Mean
    gradientAccumulation = _setter("gradient_accumulation")
    accumulationAndReplicationReductionType = _setter("reduction")


class Options:
    frozen, auto_round_num_ipus, broadcast_buffers, output_mode = False, False, True, None
    device_iterations = replication_factor = input_group_size = 1
    Distributed = types.SimpleNamespace(numProcesses=1)
    deviceIterations, replicationFactor = _setter("device_iterations"), _setter("replication_factor")
    outputMode, broadcastBuffers = _setter("output_mode"), _setter("broadcast_buffers")
    enableExecutableCaching, enableProfiling = _setter("cache"), _setter("reports")
    useIpuModel, autoRoundNumIPUs = _setter("use_model"), _setter("auto_round_num_ipus")

    def __init__(self):
        self.Training = _Training()

    def randomSeed(self, seed):
        torch.manual_seed(seed)
        return _setter("random_seed")(self, seed)

    def exists(self, name):
        return name in vars(self)

    def clone(self):
        other = copy.deepcopy(self)
        other.frozen = False
        return other


def _optimizer(stock, *names):
    class Twin(stock):
        executor = None

        def __init__(self, params, loss_scaling=1.0, max_grad_norm=None, **settings):
            assert isinstance(settings.get("betas", ()), tuple)
            super().__init__(params, **settings)
            self.loss_scaling, self.max_grad_norm, self.stock = loss_scaling, max_grad_norm, stock
            self.variable = set(settings)
            self.variable_attrs = types.SimpleNamespace(markAsConstant=self.variable.discard)
            self.saved = {"ipu_state": None, "ipu_param": None}

        def state_dict(self):
            if self.executor is not None and self.executor.attached:
                self.saved = self.executor.read_state()
            return {**super().state_dict(), **self.saved}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.saved = {key: state[key] for key in self.saved}

    arguments = ("params", "lr", "weight_decay", "loss_scaling", *names)
    Twin.__signature__ = inspect.Signature([inspect.Parameter(name, 1) for name in arguments])
    Twin.__name__, Twin.__module__ = stock.__name__, "poptorch.optim"
    return Twin


optim = types.SimpleNamespace(
    SGD=_optimizer(torch.optim.SGD, "momentum", "dampening", "nesterov", "max_grad_norm"),
    Adam=_optimizer(torch.optim.Adam, "betas", "eps", "amsgrad", "max_grad_norm"),
    AdamW=_optimizer(torch.optim.AdamW, "betas", "eps", "amsgrad", "max_grad_norm"),
    RMSprop=_optimizer(torch.optim.RMSprop, "alpha", "eps", "momentum", "centered"),
)


def _flatten(value):
    if type(value) in parsers:
        return list(parsers[type(value)].yieldTensors(value))
    return [value] if isinstance(value, torch.Tensor) else [leaf for item in value for leaf in _flatten(item)]


def _rebuild(value, tensors):
    if type(value) in parsers:
        return parsers[type(value)].reconstruct(value, tensors)
    return next(tensors) if isinstance(value, torch.Tensor) else tuple(_rebuild(item, tensors) for item in value)


def _refill(value, tensors):
    """The traced arguments with other tensors. The parser has no part in a replay."""
    if type(value) in parsers:
        fresh = {id(tensor): next(tensors) for tensor in _flatten(value)}
        return copy.copy(value).apply(lambda tensor: fresh.get(id(tensor), tensor))
    return next(tensors) if isinstance(value, torch.Tensor) else tuple(_refill(item, tensors) for item in value)


class _Quirks(TorchFunctionMode):
    """Where PopTorch's tracer departs from torch without an error."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is torch.Tensor.data:
            return args[0]
        if name == "detach":
            return args[0].detach().clone()
        if name in ("div", "__truediv__") and not any(torch.as_tensor(value).is_floating_point() for value in args):
            return torch.div(*args, rounding_mode="trunc")
        if name.strip("_") in ("floordiv", "floor_divide") and not args[0].is_floating_point():
            return torch.div(*args, rounding_mode="trunc")
        if name == "div" and (kwargs or {}).get("rounding_mode"):
            return torch.div(*args)
        if name == "gelu":
            return func(args[0], approximate="tanh")
        if name == "log_sigmoid":
            return args[0].sigmoid().log()
        if name in ("trunc", "frac"):
            whole = args[0].int().to(args[0].dtype)
            return whole if name == "trunc" else args[0] - whole
        if name in ("round", "rsub"):
            return func(*args)
        if name == "var_mean":
            variance, mean = func(*args, **(kwargs or {}))
            return variance, mean.squeeze()
        if name == "arange" and len(args) == 3 and str((kwargs or {}).get("device")) == "meta":
            assert all(type(bound) is int for bound in args) and (args[1] - args[0]) % args[2] == 0
        if name in ("triu", "tril", "sqrt"):
            assert not args[0].is_meta or (name == "sqrt" and args[0].is_floating_point())
        assert name != "copy_" or args[0].shape == args[1].shape
        with torch.enable_grad() if "grad" not in name else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


class _Tape(TorchDispatchMode):
    """A tensor that is neither given nor computed is a constant. Holding each one keeps its id its own."""

    def __init__(self, given):
        super().__init__()
        self.given, self.known = given, set(map(id, given))
        self.steps, self.constants = [], []

    def note(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and id(tensor) not in self.known:
                self.known.add(id(tensor))
                self.constants.append((tensor, tensor.detach().clone()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(tree_flatten((args, kwargs))[0])
        result = func(*args, **(kwargs or {}))
        made = tree_flatten(result)[0]
        self.known.update(map(id, made))
        if func.namespace == "aten":
            self.steps.append((func, args, kwargs or {}, made))
        return result

    def replay(self, given, wanted):
        self.note(wanted)
        values = {id(tensor): value.clone() for tensor, value in self.constants}
        values.update(zip(map(id, self.given), given))

        def current(value):
            if isinstance(value, (list, tuple)):
                return list(map(current, value))
            return values[id(value)] if isinstance(value, torch.Tensor) else value

        with torch.enable_grad():
            for func, args, kwargs, made in self.steps:
                result = func(*current(args), **{key: current(value) for key, value in kwargs.items()})
                values.update(zip(map(id, made), result if isinstance(result, (list, tuple)) else [result]))
        return current(wanted)


class Executor:
    def __init__(self, model, options=None, optimizer=None):
        self.model, self.options, self.optimizer = model, options or Options(), optimizer
        self.options.frozen = True
        self.per_update = self.options.replication_factor * self.options.Training.gradient_accumulation
        self.count = self.per_update * self.options.device_iterations
        self.weights, self.attached, self.destroyed = None, False, False
        assert optimizer is not None or self.options.Training.gradient_accumulation == 1
        assert self.options.output_mode is OutputMode.All or self.count == 1
        assert not self.options.broadcast_buffers or self.options.replication_factor == 1
        self.cached_rng = [getattr(self.options, "random_seed", 0)]
        executors.append(self)

    @property
    def rng_state(self):
        """The seed, and after a call the generator's state. The device's draws leave the host's generator alone."""
        assert self.isCompiled()
        return self.cached_rng

    @rng_state.setter
    def rng_state(self, state):
        assert self.isCompiled() and {type(number) for number in state} == {int}
        self.cached_rng = state.copy()

    def isCompiled(self):
        return self.weights is not None

    def isAttachedToDevice(self):
        return self.attached

    def compile(self, *args):
        calls["compile"] += 1
        host = self.model.state_dict(keep_vars=True)
        meta = {name: value.detach().to("meta").requires_grad_(value.requires_grad) for name, value in host.items()}
        self.inputs = _flatten(args)
        self.args = _rebuild(args, iter(tensor.chunk(self.count)[0].to("meta") for tensor in self.inputs))
        self.structure = self._run(meta, _flatten(self.args))
        self._record({name: value.detach().clone().requires_grad_(value.requires_grad) for name, value in host.items()})
        self.weights = {
            name: torch.zeros_like(value, requires_grad=value.requires_grad) for name, value in host.items()
        }
        if self.optimizer is not None:
            names = {id(value): name for name, value in host.items()}
            groups = [[self.weights[names[id(p)]] for p in group["params"]] for group in self.optimizer.param_groups]
            assert sum(map(len, groups)) == len(list(self.model.parameters())), "a parameter would get default updates"
            self.update = self.optimizer.stock([{"params": group} for group in groups], lr=0.0)
            self.optimizer.executor, self.sent = self, None
            self.setOptimizer(self.optimizer)
        self.attachToDevice()

    def attachToDevice(self):
        assert not any(executor.attached for executor in executors), "the IPUs are taken"
        self.attached = True
        self.copyWeightsToDevice()
        if self.optimizer is not None and self.optimizer.saved["ipu_state"] is not None:
            for key, value in self.optimizer.saved["ipu_state"].items():
                self.update.state[self.weights[key.split("/")[0]]][key.split("/")[1]] = copy.deepcopy(value)
            for group, rate in zip(self.update.param_groups, self.optimizer.saved["ipu_param"]):
                group["lr"] = rate

    def detachFromDevice(self):
        assert self.attached
        if self.optimizer is not None:
            self.optimizer.state_dict()
            self.update.state.clear()
        self.attached = False
        for weight in self.weights.values():
            weight.detach().fill_(float("nan"))

    def destroy(self):
        self.attached, self.destroyed = False, True

    def read_state(self):
        states = ((name, self.update.state.get(weight, {})) for name, weight in self.weights.items())
        saved = {
            f"{name}/{key}": copy.deepcopy(v) for name, state in states for key, v in state.items() if v is not None
        }
        return {"ipu_state": saved, "ipu_param": [group["lr"] for group in self.update.param_groups]}

    def setOptimizer(self, optimizer):
        settings = [{key: v for key, v in group.items() if key != "params"} for group in optimizer.param_groups]
        if settings != self.sent:
            for group, new, old in zip(self.update.param_groups, settings, self.sent or settings):
                assert all(key in optimizer.variable for key in new if new[key] != old[key]), "a constant changed"
                group.update(new)
            self.sent = settings

    def copyWeightsToDevice(self):
        assert self.attached
        calls["upload"] += 1
        for name, value in self.model.state_dict().items():
            assert value.is_floating_point(), "an integer buffer would be compiled in"
            self.weights[name].detach().copy_(value)

    def copyWeightsToHost(self):
        assert self.attached
        calls["download"] += 1
        for name, value in self.model.state_dict().items():
            value.copy_(self.weights[name].detach())

    def __call__(self, *args):
        args = _rebuild(args, iter(_flatten(args)))
        if not self.isCompiled():
            self.compile(*args)
        assert self.attached and [t.shape for t in _flatten(args)] == [t.shape for t in self.inputs]
        calls["call"] += 1
        seed, *state = self.cached_rng
        with torch.random.fork_rng([]):
            torch.set_rng_state(torch.ByteTensor(state) if state else torch.Generator().manual_seed(seed).get_state())
            result = self._execute(args)
            self.cached_rng = [seed, *torch.get_rng_state().tolist()]
        return result

    def _execute(self, args):
        results = []
        for slot in range(self.count):
            own = slot % self.options.replication_factor == 0
            weights = {name: w if own or w.requires_grad else w.clone() for name, w in self.weights.items()}
            inputs = [tensor.chunk(self.count)[slot].clone() for tensor in _flatten(args)]
            found = self.tape.replay([*weights.values(), *inputs], self.outputs + self.marked)
            results.append([self._narrow(output) for output in found[: len(self.outputs)]])
            if self.optimizer is not None:
                self._train(*found[len(self.outputs) :], ends_update=(slot + 1) % self.per_update == 0)
        outputs = [c[0] if len(c) == 1 else torch.cat([torch.atleast_1d(t) for t in c]) for c in zip(*results)]
        return _rebuild(self.structure, iter(outputs))

    def _record(self, weights):
        inputs = [tensor.chunk(self.count)[0].clone() for tensor in self.inputs]
        self.tape = _Tape([*weights.values(), *inputs])
        with torch.random.fork_rng([]), self.tape:
            self.outputs = _flatten(self._run(weights, inputs))
        self.marked = list(_marked)

    def _run(self, weights, inputs):
        _marked.clear()
        scopes.clear()
        args = _refill(self.args, iter(inputs))
        with torch.enable_grad(), _Quirks():
            return functional_call(self.model, weights, args)

    def _train(self, loss, ends_update):
        with torch.enable_grad():
            (loss if self.options.Training.reduction is ReductionType.Sum else loss / self.per_update).backward()
        if ends_update:
            if self.optimizer.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(list(self.weights.values()), self.optimizer.max_grad_norm)
            self.update.step()
            self.update.zero_grad(set_to_none=True)

    @staticmethod
    def _narrow(output):
        return output.detach().to(
            {torch.int64: torch.int32, torch.float64: torch.float32}.get(output.dtype, output.dtype)
        )


trainingModel = inferenceModel = Executor
