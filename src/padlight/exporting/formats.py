"""Writing a program as a file, and running that file as its user would."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Sequence

import torch

from padlight.exporting.onnx.operators import in_known_operators
from padlight.exporting.onnx.rewriting import refuse
from padlight.exporting.signature import Tensors, brief
from padlight.tracing.trees import TraceError

Runner = Callable[[Tensors], Tensors]
_OLDEST_TORCH = "2.11"


def require_format(path: Path) -> None:
    """Refuse a file that cannot be written here, before any work is done."""
    if path.suffix not in (".onnx", ".pt2") or path.is_dir():
        raise ValueError(f"Cannot export to {path}. Name a file that ends in .onnx or .pt2.")
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(
            f"Exporting needs torch {_OLDEST_TORCH} or later, but this is torch {torch.__version__}. Take the "
            "checkpoint to an environment that has it."
        )
    if path.suffix == ".onnx":
        missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]
        if missing:
            raise ImportError(f"An ONNX file needs {', '.join(missing)}. Install padlight[export], or write a .pt2.")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read when onnxruntime is imported.


def write(
    program: "torch.export.ExportedProgram", path: Path, axes: Mapping[str, Dict[int, str]], outputs: Sequence[str]
) -> None:
    """Write ``program`` in the format of the path's suffix. ``axes`` names the dimensions that vary in each input."""
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order"):
            raise TraceError(
                f"The module cannot be exported: it uses the operator {node.target}, which is not one of torch's own, "
                "so the file would not load without its library. Compute that beforehand, as a field of the graphs."
            )
    if path.suffix == ".pt2":
        program.example_inputs = None  # They are the user's data.
        torch.export.save(program, path)
        return
    from onnxscript import optimizer

    from padlight.exporting.onnx.translations import name_outputs, translations

    try:
        converted: Any = torch.onnx.export(
            in_known_operators(program),
            input_names=list(axes),
            dynamic_shapes=dict(axes),
            custom_translation_table=translations(),
            verbose=False,
            optimize=False,  # Its rewrites take a constant below 1e-8 for zero, such as an epsilon or a molar mean.
        )
        name_outputs(converted.model.graph, outputs)
        optimizer.fold_constants(converted.model)
        optimizer.remove_unused_nodes(converted.model)
    except TraceError as refusal:  # Torch has added the node and its stack to the message.
        raise TraceError(str(refusal).partition("\n")[0]) from None
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise TraceError(
            f"The module cannot be exported to ONNX: converting it raises {brief(cause)}. Write a .pt2 file instead."
        ) from error
    converted.save(path, external_data=False)


def read(path: Path) -> Runner:
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: module(**inputs)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        problem = f"onnxruntime cannot load it, and raises {brief(error)}"
        refuse(problem, "If it lacks an operator for a dtype, compute that one in float32")
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Tensors) -> Tensors:
        found = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
        return dict(zip(names, map(torch.as_tensor, found)))

    return run
