"""A ``TensorFrame`` of PyTorch Frame as the tensors that it holds."""

import copy
from typing import Dict, Iterable, Iterator, List, Tuple

from torch import Tensor
from torch_geometric.typing import TensorFrame

from padlight import compat

_RAGGED = ("values", "offset")


def is_frame(value: object) -> bool:
    """Whether it is a frame with columns."""
    return isinstance(value, TensorFrame) and bool(value.feat_dict)


def frame_tensors(frame: TensorFrame) -> Dict[str, Tensor]:
    """Their names hold all else that a frame says, so a trace that depends on those cannot go stale."""
    return {name: tensor for name, tensor, _ in _tensors(frame)}


def tensors_with_rows(frame: TensorFrame) -> List[str]:
    """Those of ``frame_tensors`` that have a row for each of the frame's."""
    return [name for name, _, has_rows in _tensors(frame) if has_rows]


def with_tensors(frame: TensorFrame, tensors: Iterable[object]) -> TensorFrame:
    """A frame that holds others in place of its ``frame_tensors``, which may have another number of rows."""
    given = iter(tensors)

    def replaced(part: TensorFrame) -> object:
        if isinstance(part, dict):
            return {key: replaced(each) for key, each in part.items()}
        if not hasattr(part, "num_cols"):
            return next(given)
        part = copy.copy(part)
        vars(part).update({name: next(given) for name in (_RAGGED if _is_ragged(part) else _RAGGED[:1])})
        if isinstance(part.values, Tensor):
            part.num_rows = (part.offset.size(0) - 1) // part.num_cols if _is_ragged(part) else part.values.size(0)
        return part

    result = compat.frame_without_length(frame)
    result.feat_dict = replaced(frame.feat_dict)
    result.y = None if frame.y is None else replaced(frame.y)
    return result


def blank_frame(frame: TensorFrame, rows: int) -> TensorFrame:
    """``rows`` rows of zeros, with the columns of a frame that has no rows."""

    def blank(name: str, tensor: Tensor, has_rows: bool) -> Tensor:
        return tensor.new_zeros(rows, *tensor.shape[1:]) if has_rows else tensor

    result = with_tensors(frame, (blank(*each) for each in _tensors(frame)))
    for _, part in _parts(result):
        if _is_ragged(part):
            part.offset, part.num_rows = part.offset.new_zeros(rows * part.num_cols + 1), rows
    return result


def _is_ragged(part: object) -> bool:
    return type(part).__name__ == "MultiNestedTensor"


def _parts(frame: TensorFrame) -> Iterator[Tuple[str, TensorFrame]]:
    for kind, held in frame.feat_dict.items():
        name = f"{kind} {frame.col_names_dict[kind]}"
        yield from ((f"{name} {k}", each) for k, each in held.items()) if isinstance(held, dict) else [(name, held)]
    yield from [] if frame.y is None else [("y", frame.y)]


def _tensors(frame: TensorFrame) -> Iterator[Tuple[str, Tensor, bool]]:
    for name, part in _parts(frame):
        if _is_ragged(part):
            yield from ((f"{name} {each}", getattr(part, each), False) for each in _RAGGED)
        elif hasattr(part, "num_cols"):  # Embeddings, side by side.
            starts = part.offset.tolist()
            yield f"{name} at {starts}", part.values if len(part.values.shape) == 2 else _no_rows(part, starts), True
        else:
            yield name, part, True


def _no_rows(part: TensorFrame, starts: List[int]) -> Tensor:
    return part.values.new_zeros(0, starts[-1])
