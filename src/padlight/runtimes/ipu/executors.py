"""Running stages through PopTorch's executors."""

import os
from contextlib import ExitStack
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from padlight.runtimes.ipu.base import IPURuntime, MicroBatch
from padlight.runtimes.ipu.narrowing import NARROW, check_fits
from padlight.runtimes.ipu.optimizers import PopTorchTwin
from padlight.runtimes.ipu.sdk import check_devices, load_poptorch
from padlight.runtimes.ipu.settings import Settings
from padlight.runtimes.ipu.stage import Stage
from padlight.runtimes.ipu.weights import Weight
from padlight.runtimes.ipu.wrapper import Wrapper, stacked

_EXACT_IN_FLOAT32 = 2**24


class _Program(NamedTuple):
    executor: Any
    changed: List[Weight]  # By each call.


class PopTorchRuntime(IPURuntime):
    """Has an executor for each stage. Only one is attached at a time, so that they share the IPUs."""

    emulated = False

    def __init__(self, model: torch.nn.Module, settings: Settings, training: bool) -> None:
        super().__init__(model, settings)
        self.poptorch = load_poptorch()
        self.programs: Dict[Stage, _Program] = {}
        self.attached: Any = None
        self.twin: Optional[PopTorchTwin] = None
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

    def execute(self, stage: Stage, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        fault = self.update.clipping_fault(self.settings.loss_scaling) if self.update else None
        if self.update and fault:
            self.update.refuse(fault)
        inputs = stacked(stage, slots)
        if stage not in self.programs:
            self.programs[stage] = self._program(stage)
        executor, changed = self.programs[stage]
        if executor is not self.attached:
            self._attach(executor, inputs, stage.training)
        elif upload:
            executor.copyWeightsToDevice()
        if stage.training:
            assert self.twin is not None
            self.twin.follow()
            executor.setOptimizer(self.twin.optimizer)
        outputs = executor(*inputs)[:-1]
        self.weights.outdate(changed, executor.copyWeightsToHost)
        # An output that is a constant comes back once, not for each slot.
        return [
            [output[position % len(output)] for output in outputs]
            for position, slot in enumerate(slots)
            if slot.is_real
        ]

    def fetch_optimizer_state(self) -> None:
        if self.twin is not None:
            self.twin.save_state()

    def drop(self, stage: Stage) -> None:
        if stage in self.programs:
            self.weights.fetch()
            self.fetch_optimizer_state()
            executor = self.programs.pop(stage).executor
            executor.destroy()
            self.attached = None if executor is self.attached else self.attached

    def release(self) -> None:
        with ExitStack() as stack:
            for program in self.programs.values():
                stack.callback(program.executor.destroy)
            super().release()

    def _program(self, stage: Stage) -> _Program:
        options = self._options(stage.training)
        if self.settings.report_dir:
            name = f"{'training' if stage.training else 'inference'}_{len(self.programs)}"
            options.enableProfiling(os.path.join(self.settings.report_dir, name))
        if not stage.training:
            return _Program(self.poptorch.inferenceModel(Wrapper(self.poptorch, stage, []), options), stage.written)
        assert self.update is not None
        trained = stage.trained(self.update.optimizer)
        wrapper = Wrapper(self.poptorch, stage, trained)
        groups = self.update.groups_over(trained, [getattr(wrapper, wrapper.names[weight]) for weight in trained])
        self.twin = PopTorchTwin(self.poptorch, self.update, groups, self.settings.loss_scaling)
        return _Program(self.poptorch.trainingModel(wrapper, options, self.twin.optimizer), trained + stage.written)

    def _attach(self, executor: Any, inputs: List[Tensor], training: bool) -> None:
        """Compiling and attaching both upload the weights."""
        self.weights.fetch()
        if self.attached is not None:
            self.attached.detachFromDevice()
            self.attached = None
        if not executor.isCompiled():
            with torch.enable_grad():
                executor.compile(*inputs)
        if not executor.isAttachedToDevice():
            executor.attachToDevice()
        self.attached = executor
        if training:
            assert self.twin is not None
            # Restored state brings its old learning rates along, and PopTorch sends settings only when they change.
            self.twin.optimizer.param_groups[0]["lr"] += 1
            executor.setOptimizer(self.twin.optimizer)

    def _options(self, training: bool) -> Any:
        poptorch, settings = self.poptorch, self.settings
        given, geometry = settings.options(training), settings.geometry(training)
        options = poptorch.Options() if given is None else given.clone()
        options.deviceIterations(geometry.iterations)
        options.replicationFactor(geometry.replicas)
        options.Training.gradientAccumulation(geometry.accumulation)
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
