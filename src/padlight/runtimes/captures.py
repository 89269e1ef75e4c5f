"""Recording work on a GPU as CUDA graphs, and replaying it for as long as its memory stays in place."""

import warnings
from collections import deque
from contextlib import suppress
from typing import Callable, Deque, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple
from weakref import WeakSet

import torch
from torch import Tensor

from padlight import compat
from padlight.compat import patches
from padlight.tracing.recording import without_collecting

Work = Callable[[], Sequence[Tensor]]
Fixed = Dict[str, List[object]]  # What a capture holds on to, such as addresses, by the kind of thing that has them.
_MAX_UPLOADS = 12  # Those of three or four batches.
_LEAST_REPLAYS = 16  # A capture waits for the device and empties its cache, which fewer replays do not make up for.
_MOST_SHORT_LIVES = 8
_WAITING = "called a synchronizing CUDA operation"
_USUAL_CAUSE = "The usual cause is an operator that waits for the GPU, as many in torch.linalg do."


class CudaGraphs:
    """The calls that need a GPU. All else in the CUDA runtime is host logic.

    Its graphs share one pool of memory, so a replay may overwrite the outputs of any other.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.uploads: Deque[torch.cuda.Event] = deque()
        self.sharing: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def upload(self, parts: List[Tensor]) -> Tensor:
        """Host vectors of one dtype, joined on the device. From memory that is not pinned, the host would wait."""
        # A host that ran far ahead of the device would pin a batch for each step in between.
        if len(self.uploads) == _MAX_UPLOADS:
            self.uploads.popleft().synchronize()
        pinned = torch.empty(sum(map(len, parts)), dtype=parts[0].dtype, device="cpu", pin_memory=True)
        joined = torch.cat(parts, out=pinned).to(self.device, non_blocking=True)
        self.uploads.append(torch.cuda.current_stream(self.device).record_event())
        return joined

    def has_work(self) -> bool:
        return not torch.cuda.current_stream(self.device).query()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def warm_up(self, work: Work) -> Tuple[Sequence[Tensor], bool]:
        """Run ``work`` on the stream of the capture, so that libraries set themselves up for that stream.

        Returns its outputs, and whether it made the host wait, which would make a capture fail.
        """
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        noticing = patches.SYNC_DEBUG_MODE.setting(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, 1)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", _WAITING)
            with noticing:
                outputs = work()
        main.wait_stream(self.stream)
        others = [each for each in caught if _WAITING not in str(each.message)]
        for each in others:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
        return outputs, len(others) < len(caught)

    def capture(self, work: Work) -> Tuple[Callable[[], None], Sequence[Tensor]]:
        """Record ``work`` without running it. Each call of the returned function overwrites the outputs."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        other = next(iter(self.sharing), None)  # Torch refuses a pool whose graphs are all gone.
        pool = torch.cuda.graph_pool_handle() if other is None else other.pool()
        # A graph needs cuBLAS's workspace in the pool. One from outside could be freed while the graph lives.
        compat.drop_cublas_workspaces()
        try:
            # A loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                outputs = work()
        except RuntimeError:
            self.sharing.clear()
            with suppress(RuntimeError):  # Torch 2.11 would go on filling the pool, and never empty its cache again.
                compat.end_allocating_to_pool(self.device, pool)
            # Torch leaves its random generator in the capture's state, which only another capture ends.
            torch.cuda.set_stream(main)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self.device)
            raise
        finally:
            compat.drop_cublas_workspaces()
        self.sharing.add(graph)
        return graph.replay, outputs


class _Captured(NamedTuple):
    replay: Callable[[], None]
    inputs: List[Tensor]
    outputs: Sequence[Tensor]


class Captures:
    """The graphs of one piece of work, one for each form that it takes. Nothing is run twice.

    The first call is a real one that doubles as warm-up. Later forms need none, and so no memory outside the pool.

    Attributes:
        fixed: What the graphs hold on to. None before a warm-up has succeeded.
        replays: Since the latest warm-up.
    """

    def __init__(self, graphs: CudaGraphs, label: Callable[[str, int], str] = lambda kind, place: kind) -> None:
        self.graphs = graphs
        self.label = label
        self.can_capture = True
        self.captured: Dict[Hashable, _Captured] = {}
        self.fixed: Optional[Fixed] = None
        self.replays = self.short_lives = self.waits = 0

    def __call__(
        self,
        form: Hashable,
        work: Callable[[List[Tensor]], Sequence[Tensor]],
        tensors: List[Tensor],
        fixed: Callable[[], Fixed],
    ) -> Sequence[Tensor]:
        """Do ``work(tensors)`` on the device. The outputs last until the next replay of any graph."""
        if self.can_capture and fixed() != self.fixed:
            return self._warm_up(lambda: work(self._on_device(tensors)), fixed)
        captured = self.captured.get(form) or self._capture(form, work, tensors)
        if captured is None:
            return work(self._on_device(tensors))
        for own, given in zip(captured.inputs, tensors):
            own.copy_(given, non_blocking=True)
        captured.replay()
        self.replays += 1
        return captured.outputs

    def clear(self) -> None:
        self.captured, self.fixed = {}, None

    def give_up(self, cause: str) -> None:
        self.can_capture = False
        self.clear()
        warnings.warn(f"padlight could not capture the step as a CUDA graph, so it runs slower: {cause}", stacklevel=2)

    def _on_device(self, tensors: List[Tensor]) -> List[Tensor]:
        return [tensor.to(self.graphs.device, non_blocking=True) for tensor in tensors]

    def _warm_up(self, work: Work, fixed: Callable[[], Fixed]) -> Sequence[Tensor]:
        if self.fixed is not None:
            self.short_lives = self.short_lives + 1 if self.replays < _LEAST_REPLAYS else 0
        if self.short_lives == _MOST_SHORT_LIVES:
            self.give_up(
                f"{self._changed(fixed())} keeps changing between steps. Keep it on the GPU, and change it in place, "
                "as with copy_."
            )
        self.clear()
        outputs, has_waited = self.graphs.warm_up(work)
        # A library may wait once, while it sets itself up.
        self.fixed, self.replays, self.waits = None if has_waited else fixed(), 0, (self.waits + 1) * has_waited
        if self.waits == 2:
            self.give_up(f"it makes the host wait. {_USUAL_CAUSE}")
        return outputs

    def _changed(self, now: Fixed) -> str:
        before = self.fixed or {}
        kind = next(kind for kind in (*now, *before) if now.get(kind) != before.get(kind))
        pairs = zip(now.get(kind, ()), before.get(kind, ()))
        return self.label(kind, next((place for place, (new, old) in enumerate(pairs) if new != old), 0))

    def _capture(
        self, form: Hashable, work: Callable[[List[Tensor]], Sequence[Tensor]], tensors: List[Tensor]
    ) -> Optional[_Captured]:
        if not self.can_capture:
            return None
        inputs = [each.clone() for each in self._on_device(tensors)]
        try:
            # The collector could destroy an old graph, which CUDA forbids during a capture.
            with without_collecting():
                replay, outputs = self.graphs.capture(lambda: work(inputs))
        except RuntimeError as error:
            first = error.__context__ or error  # Ending a capture that has failed raises an error of its own.
            line = next(iter(str(first).strip().splitlines()), "").rstrip(".")
            self.give_up(f"{line}. {'' if isinstance(first, torch.cuda.OutOfMemoryError) else _USUAL_CAUSE}".strip())
            return None
        self.captured[form] = _Captured(replay, inputs, outputs)
        return self.captured[form]
