"""A graph for the CPU as one shared library, which a later run loads without importing the compiler."""

import hashlib
import inspect
import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Sequence

from torch import Tensor
from torch.fx import GraphModule

from padlight import compat

Step = Callable[..., Sequence[Tensor]]
_FILE, _CHECKSUM = "step.so", "checksum"


def suits_library(graph: GraphModule) -> bool:
    """A user's operator may change between runs, while its name in the graph stays."""
    namespaces = {getattr(node.target, "namespace", "aten") for node in graph.graph.nodes}
    return namespaces <= {"aten", "prims", "padlight"}


def compile_library(graph: GraphModule, examples: List[Tensor], options: Dict[str, Any]) -> Step:
    """Build the library, or find it on disk. The arguments are as in ``compile_with_inductor``."""
    parts = [*_contents(graph), _layout(examples), options, compat.compiler_settings()]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    folder = Path(compat.cache_folder(), "padlight", key)
    if folder.exists() and not _is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built, kept = Path(scratch, "built"), Path(scratch, "kept")
            kept.mkdir()
            for path in compat.build_library(graph, examples, options, built):
                path.rename((kept / _FILE).with_suffix(path.suffix))
            (kept / _CHECKSUM).write_bytes(_checksum(kept))
            with suppress(OSError):  # Another process was first.
                kept.rename(folder)
    run = compat.load_library(folder / _FILE)
    return lambda *inputs: run(inputs)


def checking_layout(library: Step, examples: List[Tensor], uncompiled: Step) -> Step:
    """A library reads its inputs as its ``examples`` were laid out, without looking."""
    layout, are_as_before = _essentials(_layout(examples)), compat.laid_out_like()

    def checked(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal are_as_before
        if are_as_before(*inputs):
            return library(*inputs)
        if _essentials(_layout(inputs)) == layout:
            are_as_before = compat.laid_out_like(inputs)
            return library(*inputs)
        warnings.warn("padlight could not use the compiled step, as a tensor has other strides now.", stacklevel=2)
        return uncompiled(*inputs)

    return checked


def _is_whole(folder: Path) -> bool:
    """A cleaner of old files or a power cut may have been there, and loading half a library ends the process."""
    return (folder / _CHECKSUM).exists() and (folder / _CHECKSUM).read_bytes() == _checksum(folder)


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("step.*")))).digest()


def _layout(tensors: Sequence[Tensor]) -> List[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def _essentials(layout: List[Any]) -> List[Any]:
    """The stride of a dimension with one entry means nothing."""
    return [(shape, [s for n, s in zip(shape, strides) if n > 1], dtype) for shape, strides, dtype in layout]


def _contents(graph: GraphModule) -> Iterator[Any]:
    """Its code and constants, and the source of the rewrites that it calls and of the compiler's driver."""
    yield graph.code
    yield [(name, value.dtype, value.tolist()) for name, value in graph.named_buffers()]
    functions = [compat.build_library, *(node.target for node in graph.graph.nodes if inspect.isfunction(node.target))]
    yield from sorted(map(inspect.getsource, set(map(inspect.getmodule, functions))))  # type: ignore[arg-type]
