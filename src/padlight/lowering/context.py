"""Entering and leaving a lowering."""

import functools
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Callable, Dict, Iterator, Optional

from padlight.lowering import replacements
from padlight.lowering.counts import settle
from padlight.lowering.dispatch import Lowerer
from padlight.lowering.frames import Notice, is_library, on_each_call
from padlight.lowering.shadows import SHADOWS, shadowed
from padlight.lowering.state import LOWERING, Lowering

# Their code gives `int` and `float` no other use than a call or `isinstance`.
_PLAIN_USERS = ("torch_geometric", "torch.nn.modules", "padlight.masking")


@contextmanager
def lowered(state: Lowering, notice: Optional[Notice] = None) -> Iterator[None]:
    """Set a lowering up for a block, in which ``resumed`` then runs the step.

    ``notice`` is called before each Python function of the step starts. A refusal is raised at the end of the block,
    even if the step has caught it.
    """
    seen: Dict[int, Any] = {}

    def shadow(scope: Dict[str, Any]) -> None:
        seen[id(scope)], name = scope, scope.get("__name__") or ""
        if name.startswith(_PLAIN_USERS) or (not state.is_guarded and not is_library(name)):
            stack.enter_context(shadowed(scope, set(SHADOWS)))
        elif not is_library(name) or id(scope) in state.hints.scopes:
            stack.enter_context(shadowed(scope, {"len", *state.hints.scopes.get(id(scope), (None, ()))[1]}))

    def before(frame: FrameType) -> Optional[Callable[[object], None]]:
        if id(frame.f_globals) not in seen:
            shadow(frame.f_globals)
        return None if notice is None else notice(frame)

    state.mode = Lowerer(state)
    state.watching = functools.partial(on_each_call, before)
    with ExitStack() as stack:
        stack.callback(LOWERING.reset, LOWERING.set(state))
        stack.enter_context(replacements.installed())
        for scope, _ in state.hints.scopes.values():
            shadow(scope)
        try:
            yield
            settle(by_torch=False)
        except Exception as error:
            # After a refusal that waits, the run went another way than an eager one, so that is the cause.
            state.refusal = next(iter(state.later_refusals), state.refusal)
            if state.refusal is None:
                settle(by_torch=False)  # The error may come from the number that stood in.
            if state.refusal in (None, error):
                raise
        if state.refusal is not None:
            raise state.refusal
