"""``export``: a module as a file that is kept only if it gives the module's results."""

import io
import logging
import os
import tempfile
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Optional, Sequence, Union

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.data import Batch

from padlight.batching.budget import Budget, types_of
from padlight.batching.pad import axis_sizes
from padlight.batching.schema.trees import tensors_in
from padlight.checking import Call, Graphs, default_call
from padlight.exporting import formats
from padlight.exporting.any_size import AnySize
from padlight.exporting.examples import Examples
from padlight.exporting.fixed_size import FixedSize
from padlight.exporting.signature import Tensors, describe, named_outputs, shapes_of
from padlight.masking.running import running
from padlight.tracing.comparison import InexactError
from padlight.tracing.trees import TraceError
from padlight.utils.closeness import first_mismatch, largest
from padlight.utils.randomness import copy_of, keeping_generators


class Exported(NamedTuple):
    """The dtype and shape of each input and output of a file, by its name."""

    inputs: Dict[str, str]
    outputs: Dict[str, str]


def export(
    module: torch.nn.Module,
    graphs: Graphs,
    path: Union[str, "os.PathLike[str]"],
    call: Optional[Call] = None,
    *,
    budget: Optional[Budget] = None,
    overwrite: bool = False,
    levels: Optional[Mapping[Any, str]] = None,
    follow_batch: Optional[Sequence[Any]] = None,
    exclude_keys: Optional[Sequence[Any]] = None,
) -> Exported:
    """Write ``module``, in evaluation mode, as a file over named tensors that runs without padlight or PyG.

    The file is loaded again and compared with the module on batches of other sizes. If it cannot be made, or gives
    other results, a ``TraceError`` or an ``InexactError`` is raised and nothing is written.

    Args:
        module: Any module. It stays as it is.
        graphs: Examples of its input: a dataset, a list of graphs, a loader, a batch or one graph. Up to 64 are read.
        path: A file that ends in ``.onnx``, which needs the ``export`` extra, or in ``.pt2``, for ``torch.export``.
        call: A function ``call(module, batch)`` that runs the module, as for ``check``.
        budget: The sizes of padded inputs, for a file whose shapes are all fixed. By default any batch size runs.
        overwrite: Whether to replace a file that exists.
        levels: A field's level, where the sizes leave it open, as for ``pad``.
        follow_batch: The fields that get a batch vector of their own, as in PyG's ``DataLoader``.
        exclude_keys: The fields to leave out of the batch.

    Returns:
        A pair of dicts, ``inputs`` and ``outputs``, with the dtype and shape of each of the file's tensors by name.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import SAGEConv
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> padlight.export(SAGEConv(4, 2), graphs, "model.pt2").inputs  # doctest: +SKIP
        {'x': 'float32[num_nodes, 4]', 'edge_index': 'int64[2, num_edges]'}
    """
    path = Path(path).expanduser()
    _require_writable(path, overwrite)
    module = _copy_to_export(module)
    with _quiet(), keeping_generators(), torch.inference_mode(False), torch.no_grad():
        examples = Examples(graphs, levels or {}, follow_batch or (), exclude_keys or (), types_of(budget))
        chosen = call or default_call(module, examples.batch(examples.traced), "export")

        def run(batch: Batch) -> Tensors:
            with running(module, batch):
                return named_outputs(chosen(module, batch))

        if examples.sample is not None:
            _require_no_seeds(run, examples)
        outputs = list(run(examples.batch(examples.traced)))
        if budget is None:
            traced: Union[AnySize, FixedSize] = AnySize(module, run, examples)
        else:
            traced = FixedSize(module, run, examples, axis_sizes(budget, examples.layout))
        # On the same file system, so that the file arrives whole or not at all.
        beside = next(folder for folder in path.absolute().parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".padlight-", dir=beside) as folder:
            draft = Path(folder, path.name)
            formats.write(traced.program, draft, traced.axes, outputs)
            _compare(formats.read(draft), run, traced)
            _require_writable(path, overwrite)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
    return Exported(*shapes_of(traced.program, traced.axes, outputs))


def _require_writable(path: Path, overwrite: bool) -> None:
    formats.require_format(path)
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Name another file, or pass overwrite=True to replace it.")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the pages that torch's exporters log and print about themselves. What matters in them is raised too."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _copy_to_export(module: object) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"export got a {type(module).__name__} as the module. Pass a torch.nn.Module, then the graphs.")
    lazy = [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if is_lazy(tensor)]
    if lazy:
        raise ValueError(f"The lazy weight {lazy[0]!r} has no values yet. Train the module or load its weights first.")
    if getattr(module, "input_grads", ()):
        raise TraceError(
            f"The module cannot be exported: it has input_grads={module.input_grads!r}, and a file cannot "
            "differentiate by its inputs. Export a module that returns the energy, and differentiate the .pt2 program."
        )
    # Torch cannot copy a result that a layer has kept from a training step.
    kept = [x for part in module.modules() for x in tensors_in(list(vars(part).values())) if x.grad_fn is not None]
    with torch.inference_mode(False):
        return copy_of(module, {id(x): x.detach().clone() for x in kept}).cpu().eval()


def _require_no_seeds(run: Callable[[Batch], Tensors], examples: Examples) -> None:
    """Refuse a module that reads a sample's seeds. In the trials, ``batch_size`` would be the number of graphs."""
    expected = run(examples.sample)
    try:
        found = run(examples.batch([0]))
        is_same = not any(_difference(found[name], value, largest(value)) for name, value in expected.items())
    except (AttributeError, KeyError):
        is_same = False
    if not is_same:
        raise TraceError(
            "The module cannot be exported: its result depends on the sample's seeds, as through batch.batch_size, "
            "or on chance. Return a row for each node from forward, and pick the seeds' rows in the step."
        )


def _compare(file: formats.Runner, run: Callable[[Batch], Tensors], traced: Union[AnySize, FixedSize]) -> None:
    examples, scales = traced.examples, {}  # type: Examples, Dict[str, float]
    for about, wanted, is_given in examples.trials():
        positions = traced.fitting(wanted)
        if not positions:
            continue
        try:
            expected = run(examples.batch(positions))
        except Exception as error:
            if not is_given:
                continue  # The module has no result that the file could miss.
            raise TraceError(
                f"The module cannot be exported: it raises {type(error).__name__} ({error}) on {about}. It must take "
                "any batch of the graphs, so switch off options such as cached=True."
            ) from error
        try:
            found = file(traced.inputs(positions))
        except Exception as error:
            raise InexactError(_not_kept(f"it raises {type(error).__name__} ({str(error)[:300]})", about)) from error
        if found.keys() != expected.keys():
            raise InexactError(_not_kept(f"it returns {list(found)} and the module {list(expected)}", about))
        for name, value in expected.items():
            scales[name] = max(scales.get(name, 0.0), largest(value))
            difference = _difference(traced.real_part(found[name], value), value, scales[name])
            if difference:
                raise InexactError(_not_kept(f"its {name} {difference}", about))


def _difference(found: Tensor, expected: Tensor, scale: float) -> Optional[str]:
    """How ``found`` differs by more than the rounding of numbers up to ``scale``, if it does."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {describe(found, {})} and the module's {describe(expected, {})}"
    allowed = scale * torch.finfo(expected.dtype).eps ** 0.5 / 4 if expected.is_floating_point() else 0.0
    mismatch = first_mismatch(found, expected, allowed)
    return mismatch and f"has {mismatch[0]:.6g} where the module's has {mismatch[1]:.6g}"


def _not_kept(problem: str, about: str) -> str:
    return (
        f"The exported file was not kept: on {about}, {problem}. Look in the module for random draws and for a branch "
        "on a size, or try the other of .onnx and .pt2, or a fixed budget."
    )
