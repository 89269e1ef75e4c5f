"""In place of a GPU: replays queue up and take a stated time, and to read their results is to wait for all of them."""

import time

import torch
from host import IdleGraphs
from torch import Tensor

import padlight
from padlight.runtimes.cuda import CudaRuntime
from padlight.utils.watch import HARMLESS

HARMLESS.add(__name__)  # It stands for torch, and not for code of the user's.
READS = {Tensor.cpu, Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__bool__, Tensor.__float__, Tensor.__int__}


class Queue:
    """Notes for each epoch how long the device had no work before each of its launches."""

    def __init__(self, seconds):
        self.seconds, self.busy_until, self.gaps = seconds, 0.0, []

    def launch(self, epoch, updates):
        now = time.perf_counter()
        self.gaps += [[] for _ in range(epoch + 1 - len(self.gaps))]
        self.gaps[epoch].append(max(now - self.busy_until, 0))
        self.busy_until = max(now, self.busy_until) + updates * self.seconds

    def wait(self):
        while time.perf_counter() < self.busy_until:  # As CUDA does. A sleep would overshoot.
            pass


def results_of(queue):
    class Result(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            is_selection = func is Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool
            if func in READS or is_selection:
                queue.wait()
            result = super().__torch_function__(func, types, args, kwargs)
            return result.as_subclass(Tensor) if func is Tensor.cpu else result

    return Result


class OnQueue(padlight.StaticStrategy, IdleGraphs):
    def __init__(self, queue, iterations):
        super().__init__(device_iterations=iterations)
        self.queue, self.result = queue, results_of(queue)

    def make_runtime(self):
        return CudaRuntime(False, self)

    def has_work(self):
        return time.perf_counter() < self.queue.busy_until

    def capture(self, work):
        outputs = [each.as_subclass(self.result) for each in work()]
        updates, trainer = len(outputs[0]), self.lightning_module.trainer
        return lambda: self.queue.launch(trainer.current_epoch, updates), outputs
