"""Strings made from a size or a tensor. Each gets a stand-in, which a replay fills in wherever the string goes."""

from typing import Any, Callable, NamedTuple

from padlight.lowering.frames import is_library, is_standard
from padlight.lowering.state import LOWERING, Frames, current_frames


class Text(NamedTuple):
    value: Any
    render: Callable[[Any], str]
    frames: Frames


def stand_in(value: Callable[[], Any], render: Callable[[Any], str], outline: str) -> str:
    """For ``render(value())``. A library only makes messages, for which the ``outline`` will do."""
    state = LOWERING.get()
    if state is None:
        return outline
    frames = current_frames()  # The last three are padlight's own.
    modules = (frame.f_globals.get("__name__") or "__main__" for frame, _ in frames[-4::-1])
    if is_library(next((name for name in modules if not is_standard(name)), "padlight")):
        return outline
    text = f"<{outline}, text {len(state.texts)}>"
    state.texts[text] = Text(value(), render, frames)
    return text
