"""Strings made from a size or a tensor. Each gets a stand-in, which a replay fills in wherever the string goes."""

from typing import Any, Callable, NamedTuple

from padlight.lowering.frames import is_called_by_user
from padlight.lowering.state import LOWERING, Frames, current_frames


class Text(NamedTuple):
    value: Any
    render: Callable[[Any], str]
    frames: Frames


def stand_in(value: Callable[[], Any], render: Callable[[Any], str], outline: str) -> str:
    """Return a placeholder string that each replay replaces by ``render(value())``.

    A library only makes messages from such strings, so it gets the plain ``outline``.
    """
    state = LOWERING.get()
    # The last three are padlight's own. In a variable, the frames would form a cycle that keeps all their tensors.
    if state is None or not is_called_by_user(current_frames()[-4::-1]):
        return outline
    text = f"<{outline}, text {len(state.texts)}>"
    state.texts[text] = Text(value(), render, current_frames())
    return text
