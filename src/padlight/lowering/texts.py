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
    if state is None:
        return outline
    frames = current_frames()  # The last three are padlight's own.
    if not is_called_by_user(frames[-4::-1]):
        return outline
    text = f"<{outline}, text {len(state.texts)}>"
    state.texts[text] = Text(value(), render, frames)
    return text
