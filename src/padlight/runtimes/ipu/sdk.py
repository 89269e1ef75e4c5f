"""Finding PopTorch and IPUs, and saying what to do where they are missing."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Callable, List, Protocol, Tuple

from torch import Tensor
from torch.optim import Optimizer

_EMULATE = "To run on the CPU instead, pass strategy=padlight.IPUStrategy(runtime='emulator')."
_SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


class Options(Protocol):
    """What padlight reads of a ``poptorch.Options``."""

    use_model: bool
    exists: Callable[[str], bool]
    enableProfiling: Callable[[str], object]


class Executor(Protocol):
    """What padlight uses of a ``poptorch.PoplarExecutor``."""

    rng_state: List[int]
    compile: Callable[..., None]
    isCompiled: Callable[[], bool]
    isAttachedToDevice: Callable[[], bool]
    attachToDevice: Callable[[], None]
    detachFromDevice: Callable[[], None]
    copyWeightsToDevice: Callable[[], None]
    copyWeightsToHost: Callable[[], None]
    setOptimizer: Callable[[Optimizer], None]
    destroy: Callable[[], None]

    def __call__(self, *inputs: Tensor) -> Tuple[Tensor, ...]: ...


def is_installed() -> bool:
    return sys.modules.get("poptorch") is not None or importlib.util.find_spec("poptorch") is not None


def load_poptorch() -> ModuleType:
    if not is_installed():
        raise ImportError(f"PopTorch is not installed. Install the wheel that comes with the Poplar SDK. {_EMULATE}")
    try:
        return importlib.import_module("poptorch")
    except Exception as error:  # A wrong torch version fails an assertion.
        raise ImportError(
            f"PopTorch is installed, but importing it fails ({type(error).__name__}: {error}). Run `source "
            f"<poplar-sdk>/enable` in this shell, and use the torch version that its wheel asks for. {_EMULATE}"
        ) from error


def is_simulated(options: Options) -> bool:
    from_environment = any(os.environ.get(name) == "1" for name in _SIMULATOR_VARIABLES)
    return bool(options.use_model) if options.exists("use_model") else from_environment


def check_devices(poptorch: ModuleType, options: Options, ipus: int) -> None:
    if is_simulated(options) or poptorch.ipuHardwareIsAvailable(ipus):
        return
    if poptorch.ipuHardwareIsAvailable(1):
        raise RuntimeError(
            f"The run needs {ipus} IPUs (devices times pipeline stages), but this machine has fewer. Lower devices, or "
            "shorten the pipeline. `gc-monitor` lists the IPUs."
        )
    raise RuntimeError(
        "PopTorch finds no IPU. Check with `gc-monitor`, or pass strategy=padlight.IPUStrategy(ipu_model=True) for "
        f"Poplar's simulator. {_EMULATE}"
    )
