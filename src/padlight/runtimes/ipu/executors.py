"""Running stages through PopTorch's executors."""

import itertools
import os
from contextlib import ExitStack
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from padlight.runtimes.ipu.base import IPURuntime, MicroBatch
from padlight.runtimes.ipu.narrowing import NARROW, check_fits, overflow_error
from padlight.runtimes.ipu.optimizers import PopTorchOptimizer
from padlight.runtimes.ipu.program import Program
from padlight.runtimes.ipu.sdk import Executor, Options, check_devices, is_simulated, load_poptorch
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weight
from padlight.runtimes.ipu.wrapper import Wrapper, stacked

_EXACT_IN_FLOAT32 = 2**24


class _Compiled(NamedTuple):
    executor: Executor
    changed: List[Weight]  # By each call.
    watched: List[Node]  # Those whose integers may wrap around, in the order of their flags.
    name: str  # Of its stage, the same in every run.
    layout: str  # Of its IPUs, on which the size of its random state depends.


class PopTorchRuntime(IPURuntime):
    """Has an executor for each stage. Only one is attached at a time, so that they share the IPUs."""

    def __init__(self, model: torch.nn.Module, settings: IPUSettings, training: bool) -> None:
        super().__init__(model, settings)
        self.poptorch = load_poptorch()
        self.executors: Dict[Program, _Compiled] = {}
        self.attached: Optional[Executor] = None
        self.draws: Dict[str, Any] = {}  # By name, the random states that wait for an executor.
        self.on_device: Optional[PopTorchOptimizer] = None
        self._options(training)  # So that missing IPUs are noticed before anything runs.
        for name, parameter in model.named_parameters():
            if parameter.dtype not in (torch.float32, torch.float16):
                raise NotImplementedError(
                    f"The parameter {name!r} is {parameter.dtype}, but an IPU has float32 and float16 only. Call "
                    ".float() on the module, and use precision='32-true' or '16-true'."
                )

    def for_device(self, tensor: Tensor, name: str) -> Tensor:
        """PopTorch would compile an integer or boolean buffer in as a constant, so it is held as float32."""
        if tensor.is_floating_point():
            check_fits(tensor, NARROW.get(tensor.dtype), repr(name))
            return tensor if tensor.dtype == torch.float16 else tensor.float()
        if (tensor.long().abs() > _EXACT_IN_FLOAT32).any():
            raise ValueError(
                f"{name!r} holds integers beyond {_EXACT_IN_FLOAT32}, which an IPU cannot keep exactly in a buffer. "
                "Renumber them, or pass them as a field of the batch."
            )
        return tensor.float()

    def execute(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        fault = self.update.clipping_fault(self.settings.loss_scaling) if self.update else None
        if self.update and fault:
            self.update.refuse(fault)
        inputs = stacked(program, slots)
        if program not in self.executors:
            self.executors[program] = self._compile(program)
        compiled = self.executors[program]
        executor = compiled.executor
        if executor is not self.attached:
            self._attach(executor, inputs, program.training)
        elif upload:
            executor.copyWeightsToDevice()
        if compiled.name in self.draws:
            saved = self.draws.pop(compiled.name)
            state = saved["state"].tolist() if saved["layout"] == compiled.layout else []
            executor.rng_state = [saved["seed"], *state]
        if program.training:
            assert self.on_device is not None
            self.on_device.follow()
            executor.setOptimizer(self.on_device.optimizer)
        *outputs, flags = executor(*inputs)[: len(program.graph.results) + 1]
        for node in itertools.compress(compiled.watched, flags.any(0).tolist()):
            raise overflow_error(node, torch.int32)
        # An output that is a constant comes back once, not for each slot.
        results = [
            program.results_of(slot.branch, [output[position % len(output)] for output in outputs])
            for position, slot in enumerate(slots)
            if slot.is_real
        ]
        if program.changes_state:
            self._discard_if_failed([slot for slot in slots if slot.is_real], results)
        self.weights.outdate(compiled.changed, executor.copyWeightsToHost)
        return results

    def _discard_if_failed(self, slots: List[MicroBatch], results: List[Sequence[Tensor]]) -> None:
        """The call has made its updates by now, so none of the device's state may come back."""
        try:
            for slot, returned in zip(slots, results):
                slot.branch.raise_failure(returned)
        except Exception as error:
            self.weights.discard()
            self.on_device = None
            raise type(error)(
                f"{error}\nThe IPU had used that value already, so its state is dropped. The module and the optimizer "
                "are as they were when they were last read. Resume from a checkpoint."
            ) from None

    def fetch_optimizer_state(self) -> None:
        if self.on_device is not None:
            self.on_device.save_state()

    def generators(self) -> Dict[str, Any]:
        found = {}
        for compiled in self.executors.values():
            if compiled.executor.isCompiled():
                seed, *state = compiled.executor.rng_state
                found[compiled.name] = {"seed": seed, "state": torch.tensor(state).long(), "layout": compiled.layout}
        return {**found, **self.draws}

    def load_generators(self, saved: Dict[str, Any]) -> None:
        self.draws = dict(saved)

    def drop(self, program: Program) -> None:
        if program in self.executors:
            name = self.executors[program].name
            # The next program goes on from here, instead of repeating the draws from its seed.
            self.draws.update({key: state for key, state in self.generators().items() if key == name})
            self.weights.fetch()
            self.fetch_optimizer_state()
            executor = self.executors.pop(program).executor
            executor.destroy()
            self.attached = None if executor is self.attached else self.attached

    def release(self) -> None:
        with ExitStack() as stack:
            for compiled in self.executors.values():
                stack.callback(compiled.executor.destroy)
            super().release()

    def _compile(self, program: Program) -> _Compiled:
        options = self._options(program.training)
        if self.settings.report_dir:
            name = f"{'training' if program.training else 'inference'}_{len(self.executors)}"
            options.enableProfiling(os.path.join(self.settings.report_dir, name))
        key = next(str(key) for key, stage in self.stages.items() if stage.program is program)
        layout = f"{self.settings.ipus(program.training)} {'simulated' if is_simulated(options) else 'real'}"
        if not program.training:
            wrapper = Wrapper(self.poptorch, program, [])
            return _Compiled(
                self.poptorch.inferenceModel(wrapper, options), program.written, wrapper.watched, key, layout
            )
        assert self.update is not None
        trained = self.update.among(program.trained)
        wrapper = Wrapper(self.poptorch, program, trained)
        groups = self.update.groups_over(trained, [getattr(wrapper, wrapper.names[weight]) for weight in trained])
        self.on_device = PopTorchOptimizer(self.poptorch, self.update, groups, self.settings.loss_scaling)
        executor = self.poptorch.trainingModel(wrapper, options, self.on_device.optimizer)
        return _Compiled(executor, trained + program.written, wrapper.watched, key, layout)

    def _attach(self, executor: Executor, inputs: List[Tensor], training: bool) -> None:
        """Compiling and attaching both upload the weights."""
        self.weights.fetch()
        if self.attached is not None:
            self.attached.detachFromDevice()
            self.attached = None
        if not executor.isCompiled():
            # A resumed fit compiles at another step, so that must not move the host's generator.
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                executor.compile(*inputs)
        if not executor.isAttachedToDevice():
            executor.attachToDevice()
        self.attached = executor
        if training:
            assert self.on_device is not None
            # Restored state brings its old learning rates along, and PopTorch sends settings only when they change.
            self.on_device.optimizer.param_groups[0]["lr"] += 1
            executor.setOptimizer(self.on_device.optimizer)

    def _options(self, training: bool) -> Options:
        poptorch, settings = self.poptorch, self.settings
        given, call_shape = settings.options(training), settings.call_shape(training)
        options = poptorch.Options() if given is None else given.clone()
        options.deviceIterations(call_shape.iterations)
        options.replicationFactor(call_shape.replicas)
        options.Training.gradientAccumulation(call_shape.accumulation)
        # Each micro-batch's loss already carries its share of the update, and each one's outputs are needed.
        options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
        options.outputMode(poptorch.OutputMode.All)
        options.broadcastBuffers(False)
        if settings.cache_dir:
            options.enableExecutableCaching(os.fspath(settings.cache_dir))
        if settings.ipu_model:
            options.useIpuModel(True)
        if not options.exists("random_seed"):
            with torch.random.fork_rng(devices=[]):  # `randomSeed` seeds the host too.
                options.randomSeed(int(torch.randint(2**31, ())))
        check_devices(poptorch, options, settings.ipus(training))
        return options
