"""The words in which both kinds of export report another library's error."""

import torch

from padlight.tracing.source_locations import Finding, finding_of


def brief(error: BaseException) -> str:
    """The kind of an error and its first line. Those of torch's exporters run to pages."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({line[:300]})"


def without_objects(module: torch.nn.Module, error: BaseException) -> Finding:
    """Describe an ``error`` that the module raises only once its batch has lost all fields but dense tensors."""
    problem = f"The module cannot be exported: on a batch of tensors alone it raises {brief(error)},"
    remedy = "A file takes no text, dicts or sparse matrices. Keep what the module needs in dense tensors."
    return finding_of(module, error, problem, remedy)
