"""What one lowering of a step has assumed, computed and refused so far."""

import inspect
import itertools
import traceback
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Hashable,
    Iterator,
    List,
    NamedTuple,
    NoReturn,
    Optional,
    Set,
    Tuple,
    Type,
    TypeVar,
    Union,
)

import torch
from torch import Tensor

from padlight.utils.patching import assigned

T = TypeVar("T")
Frames = List[Tuple[FrameType, int]]  # Each frame with its line, from the outside in.

ADD_A_RULE = "give it a rule with padlight.register_rowwise or padlight.register_rule"


class NoRuleError(RuntimeError):
    """The step does something that has no meaning on fixed capacities."""

    def __init__(self, problem: str, remedy: str, frames: Frames) -> None:
        super().__init__(f"The step is not static: {problem}. {remedy}")
        self.problem = problem
        self.remedy = remedy
        self.frames = frames


class Restart(BaseException):
    """The step has to run again, now that ``Hints`` knows more. The user's ``except Exception`` must not catch it."""


class Guard(NamedTuple):
    """The lowered step is right for the batches on which ``number`` equals ``expected``."""

    number: Any
    expected: Any
    stack: traceback.StackSummary
    is_pin: bool = False  # Whether Python took the number as a constant.
    capacity: Optional[int] = None  # If it says that some rows fit into so many slots, which were learned for them.


class Requirement(NamedTuple):
    """What to raise if the values of a replay are such that torch would have raised. See ``requirements.require``."""

    error: Type[Exception]
    message: str
    stack: traceback.StackSummary


@dataclass
class Hints:
    """What is known of the batch that a step is lowered on. It carries over from one run of the step to the next.

    Attributes:
        values: By name, the batch's counts, and after a run on real tensors the numbers that the step computed.
        scopes: The globals in which ``len`` and the like are shadowed, each with the names.
        may_pin: Whether Python may take a count as a constant. That is futile unless each batch is the same graph.
        needs_values: Whether a run on real tensors has to come first, to find the numbers that the step computes.
        has_run_forward: Whether such a run has been tried without a backward pass.
        needs_eager_run: Whether an eager run has to come first, to fill a cache or to import a module.
        takes_shortcuts: Whether a result may be computed around tensors that torch would compute it from.
        made_eagerly: The caches and modules that have had that run.
        custom_rules: The names of the operators that were lowered by a rule of the user's.
        passed: If this is a list, the run has values and only looks for refusals. It gains those that it gets past.
        reads_at_once: Whether such a run gives ``tolist`` and ``numpy`` the real rows.
    """

    values: Dict[Any, Any] = field(default_factory=dict)
    scopes: Dict[int, Tuple[Dict[str, Any], Set[str]]] = field(default_factory=dict)
    may_pin: bool = False
    needs_values: bool = False
    has_run_forward: bool = False
    needs_eager_run: bool = False
    takes_shortcuts: bool = True
    made_eagerly: Set[object] = field(default_factory=set)
    custom_rules: Set[str] = field(default_factory=set)
    passed: Optional[List[NoRuleError]] = None
    reads_at_once: bool = False


class Lowering:
    """One run of a step.

    Attributes:
        has_values: Whether the tensors are real, so that a computed number can be read at once.
        is_guarded: False if nobody will check the guards, so that a branch must hold for any usual batch.
        stock_ties: Whether a sort may call torch's own kernel on the real rows, to break ties as it does.
        learned: The capacities that rules have learned in all traces of the step. None unless the graph runs on a CPU,
            where a computed size is checked and outgrown at little cost.
        bypassed: The tokens of the tensors that a shortcut may go around.
        sized: Those of them that no pass should narrow, as they have the margin that they need.
        defer: Has a call made on the host after the step, and returns a placeholder for its result.
        deferrals: Where the step made each of those calls, by its number.
        watch_object: Has the Python state of an object followed, under a label, although the step does not name it.
        watch_item: Has one item of a holder guarded, under a label.
        guards_values: Whether Python may branch on values that depend on weights, as a replay can be undone.
        branches: The names of the numbers that such branches read, each with its place.
        mode: The function mode that lowers torch calls.
        watching: Makes a block in which each Python function that starts is noticed.
        leaves: What gives the tensor behind each number that is not computed from others.
        generators: Each random generator that a torch call was given, with the place of that call.
        touched: The ids of the plain tensors that any torch call was given.
        rebound: By id, each plain tensor whose ``data`` was set, and what stands for it since.
        texts: By its stand-in, each ``Text`` that the step has made.
        requirements: Each with its flags, its value and its size. None if nobody will read their report.
        later_refusals: Those that wait for the end of the run, which may show how another can do without them.
    """

    def __init__(self, hints: Hints, device: torch.device, has_values: bool = False) -> None:
        self.hints = hints
        self.device = device
        self.has_values = has_values
        self.is_guarded = True
        self.stock_ties = True
        self.learned: Optional[Dict[str, int]] = None
        self.learned_names = itertools.count()
        self.bypassed: Set[int] = set()
        self.sized: Set[int] = set()
        self.defer: Optional[Callable[..., Any]] = None
        self.watch_object: Optional[Callable[[Any, str], None]] = None
        self.watch_item: Optional[Callable[[object, str, str], None]] = None
        self.guards_values = False
        self.branches: List[Tuple[Hashable, Frames]] = []
        self.mode: Any = None
        self.watching: Callable[[], ContextManager[None]] = nullcontext
        self.generators: List[Tuple[torch.Generator, Frames]] = []
        self.touched: Set[int] = set()
        self.rebound: Dict[int, Tuple[Tensor, Tensor]] = {}
        self.texts: Dict[str, Any] = {}
        self.deferrals: Dict[int, Frames] = {}
        self.later_refusals: List[NoRuleError] = []
        self.guards: Dict[Hashable, Guard] = {}
        self.requirements: Optional[List[Tuple[Requirement, Tensor, Optional[Tensor], Union[int, torch.SymInt]]]] = []
        self.leaves: Dict[Any, Callable[[], Tensor]] = {}
        self.memos: Dict[Hashable, Any] = {}
        self.serials = itertools.count()
        self.names = itertools.count()
        self.draws = 0
        self.refusal: Optional[NoRuleError] = None
        self.unsettled: List[Tuple[Any, Any, Frames]] = []  # See `counts.as_index`.

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return ``make()``, which is called only once for each key in this run."""
        if key not in self.memos:
            self.memos[key] = make()
        return self.memos[key]

    def needs_gradient_at(self, token: int) -> None:
        """Start again without shortcuts, if the step looks at a gradient that one would take another way."""
        if token in self.bypassed:
            self.hints.takes_shortcuts = False
            raise Restart

    def guard(self, number: Any, expected: float, frames: Optional[Frames] = None, is_pin: bool = False) -> None:
        """Note that the trace is right only for batches on which ``number`` equals ``expected``."""
        if number.key not in self.guards:
            self.guards[number.key] = Guard(number, expected, current_stack(frames), is_pin)


LOWERING: ContextVar[Optional[Lowering]] = ContextVar("padlight_lowering", default=None)


def lowering() -> Lowering:
    """Return the state of the lowering that is running in this thread."""
    state = LOWERING.get()
    if state is None:
        raise RuntimeError(
            "A tensor or size from a traced step is used after that step, where it has no value. Return it from the "
            "step, and keep it in a hook such as on_train_batch_end."
        )
    return state


@contextmanager
def resumed(state: Lowering) -> Iterator[None]:
    """Run the user's code in a block, with its torch calls lowered.

    A backward pass may enter it from another thread.
    """
    with assigned(LOWERING, state), state.mode, state.watching():
        yield


def current_frames() -> Frames:
    return list(traceback.walk_stack(inspect.currentframe()))[::-1]


def current_stack(frames: Optional[Frames] = None) -> traceback.StackSummary:
    """Return the lines that are running, or those of ``frames``, in a form that keeps no frame alive."""
    return traceback.StackSummary.extract(iter(frames or current_frames()), lookup_lines=False)


def refuse(problem: str, remedy: str = "", frames: Optional[Frames] = None) -> NoReturn:
    """Stop the lowering, saying what the step does and what to do instead.

    The first refusal is kept even if the step catches it, as the step would then go on along another path than it does
    eagerly.
    """
    state, error = lowering(), NoRuleError(problem, remedy, frames or current_frames())
    state.refusal = state.refusal or error
    raise error


def refuse_or_pass(problem: str, remedy: str, frames: Optional[Frames] = None) -> None:
    """Refuse, where a run that only looks for refusals can go on as the eager step does."""
    passed = lowering().hints.passed
    if passed is None:
        refuse(problem, remedy, frames)
    passed.append(NoRuleError(problem, remedy, frames or current_frames()))


def refuse_later(problem: str, remedy: str, frames: Optional[Frames] = None) -> None:
    """Note a refusal that takes effect at the end of the run, unless the run shows how another can do without it."""
    lowering().later_refusals.append(NoRuleError(problem, remedy, frames or current_frames()))
