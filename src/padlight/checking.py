"""``check``: whether a model is static, and exact when traced, and if not, where and what to do."""

import functools
import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterable, Iterator, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as is_blank
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import BaseData

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import padded_batch
from padlight.batching.planning.snapshot import peek
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.tabulate import tabulate
from padlight.batching.schema.trees import graphs_in, map_members, named_leaves
from padlight.lowering.state import NoRuleError, Restart
from padlight.runtimes.arithmetic import Arithmetic, count_arithmetic
from padlight.tracing.comparison import Verdict, compare
from padlight.tracing.inputs import Inputs, inputs_from
from padlight.tracing.padded import on_real_rows
from padlight.tracing.recording import StepSpec
from padlight.tracing.source_locations import Finding, finding_of, not_static
from padlight.tracing.trace import TraceSettings, hints_for, materialize, run_eagerly, run_with_values, trace_step
from padlight.tracing.trees import TraceError
from padlight.utils.randomness import copy_of, keeping_generators

_GRAPHS = 64  # How many graphs are read, which is enough to settle each field's level.
_USED = 16  # How many of them make the batch.
_LEAST_ARITHMETIC = 10**5  # Less says nothing about speed.

Call = Callable[[Any, Batch], Any]
Graphs = Union[Data, HeteroData, Iterable[Union[Data, HeteroData]], torch.utils.data.Dataset]


@dataclass(frozen=True)
class Report:
    """What ``check`` found. Print it to read it. It is true if the model is both exact and static.

    Attributes:
        verdict: ``"exact"`` if padding changes no result, ``"wrong"`` if the traced step differs from the eager one,
            or ``"unverifiable"`` if the two could not be compared.
        static: Whether the step can be traced once and replayed.
        findings: The faults that were found. ``module``, ``line`` and ``remedy`` describe the first one.
        arithmetic: For a static step, its ``real`` and its ``padded`` operations, their ``ratio``, and the ``line``
            that wastes most.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> def branching(model, batch):
        ...     out = model(batch.x)
        ...     return out if torch.rand(()) > 0.5 else -out
        >>> report = padlight.check(torch.nn.Linear(4, 2), graphs, branching)
        >>> report.verdict, report.static, bool(report)
        ('exact', False, False)
    """

    verdict: str
    static: bool
    findings: Tuple[Finding, ...] = ()
    arithmetic: Optional[Arithmetic] = None

    @property
    def module(self) -> Optional[str]:
        """The name and class of the submodule in which the first fault lies, if there is one."""
        return self.findings[0].module if self.findings else None

    @property
    def line(self) -> Optional[str]:
        """The file, number and text of the line on which the first fault lies, if there is one."""
        return self.findings[0].line if self.findings else None

    @property
    def remedy(self) -> Optional[str]:
        """What to change to mend the first fault, if there is one."""
        return self.findings[0].remedy if self.findings else None

    def __bool__(self) -> bool:
        """So that ``assert check(...)`` means what it seems to."""
        return self.verdict == "exact" and self.static

    def __str__(self) -> str:
        headline = f"{self.verdict.capitalize()} under padding; {'static' if self.static else 'not static'}."
        is_shown = self.arithmetic is not None and self.arithmetic.padded >= _LEAST_ARITHMETIC
        return "\n\n".join([headline, *map(str, [*self.findings, *[self.arithmetic] * is_shown])])


def check(
    model: torch.nn.Module,
    graphs: Graphs,
    call: Optional[Call] = None,
    *,
    levels: Optional[Mapping[str, str]] = None,
    follow_batch: Optional[Sequence[str]] = None,
    exclude_keys: Optional[Sequence[str]] = None,
) -> Report:
    """Trace ``model`` on a few of ``graphs``, and compare that with its eager run, in training and in evaluation mode.

    The batch is mostly padding. Results, gradients and buffers are compared. The arithmetic is counted on a batch of
    the given loader, or else on a full one. The model, the graphs and the random generators stay as they are.

    Args:
        model: Any module. If it has ``MaskedStepMixin``, its training step is checked.
        graphs: A dataset, a list of graphs, a loader, a batch or one graph.
        call: A function ``call(model, batch)`` that runs the model. By default ``forward`` gets the fields that its
            parameters name, or the whole batch if its first parameter names no field.
        levels: By field name, ``"node"``, ``"edge"`` or ``"graph"``, where that cannot be inferred, as for ``pad``.
        follow_batch: The fields that get a batch vector of their own, as in PyG's ``DataLoader``.
        exclude_keys: The fields to leave out of the batch, as in PyG's ``DataLoader``.

    Returns:
        A ``Report``, which is true if the model is both exact and static.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> print(padlight.check(torch.nn.Linear(4, 2), graphs, lambda model, batch: model(batch.x).mean(0)))
        Exact under padding; static.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"check got a {type(model).__name__} as the model. Pass a torch.nn.Module, then the graphs.")
    with torch.random.fork_rng(devices=[]):  # A loader draws a seed.
        batches = _batches_of(graphs, levels or {}, follow_batch or (), exclude_keys or ())
    is_lazy = any(map(is_blank, (*model.parameters(), *model.buffers())))
    if is_lazy:
        # Torch cannot copy a lazy buffer.
        lazy: List[Any] = list(filter(is_blank, model.buffers()))
        blanks = {id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype) for buffer in lazy}
        model = copy_of(model, blanks)
    modes = [(module, module.training) for module in model.modules()]
    try:
        getattr(model, "_before_tracing", bool)()
        device = next(model.parameters(), torch.empty(0)).device
        real, full = (
            real_rows(map_members(lambda x: x.clone().to(device) if hasattr(x, "clone") else x, each))
            for each in batches
        )
        spec = StepSpec(model, _step_of(model, call, real), roots=(call,))
        with keeping_generators(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            materialize(spec, real)
            report = _report(spec, real)
            model.train()
            return replace(report, arithmetic=count_arithmetic(spec, inputs_from(full))) if report else report
    finally:
        for module, mode in modes:
            module.training = mode


def _report(spec: StepSpec, batch: Batch) -> Report:
    model, inputs, verdict = spec.model, inputs_from(batch), Verdict()
    for training in (True, False):
        if model.training != training:
            model.train(training)
        retrace = functools.partial(trace_step, settings=TraceSettings(training, grad_enabled=True, guards_values=True))
        try:
            trace = retrace(spec, inputs)
        except TraceError as error:
            # An eager step is stock PyG, and so exact.
            finding = error.args[0] if isinstance(error.args[0], Finding) else finding_of(model, error, "", str(error))
            by_line = {each.line: each for each in _blockers(spec, inputs)}
            return Report("exact", False, (finding, *(each for line, each in by_line.items() if line != finding.line)))
        except Exception as error:
            problem = f"The step fails on real rows ({type(error).__name__}: {error})"
            return Report("unverifiable", False, (finding_of(model, error, problem, "Mend that first."),))
        found = compare(trace, spec, inputs, None, retrace)
        if found.wrong:
            return Report("wrong", True, (found.wrong,))
        verdict = verdict if verdict.unverifiable else found
    if verdict.unverifiable:
        reason = Finding(f"The trace could not be checked: {verdict.unverifiable}", remedy="Compare with an eager run.")
        return Report("unverifiable", True, (reason,))
    return Report("exact", True)


def _blockers(spec: StepSpec, inputs: Inputs) -> Iterator[Finding]:
    """Lower the step on real tensors, where it can get past most of what is refused."""
    for training, reads_at_once in itertools.product((True, False), (False, True)):
        spec.model.train(training)
        hints = replace(hints_for(inputs), scopes=spec.state_usage.scopes, reads_at_once=reads_at_once)
        while True:
            hints.passed = passed = []
            settings = TraceSettings(grad_enabled=True, guards_values=True)
            try:
                if hints.needs_eager_run:
                    hints.needs_eager_run = False
                    run_eagerly(spec, inputs, settings)
                run_with_values(spec, inputs, settings, None, hints)
            except Restart:
                continue
            except Exception as error:  # Any but a refusal may come from the way past an earlier one.
                passed += [error] if isinstance(error, NoRuleError) else []
            break
        yield from (not_static(spec.model, error) for error in passed)


def _first_of(items: Iterator[object]) -> object:
    """A loader's first batch, or a dataset's first graphs."""
    first = list(itertools.islice(items, 1))
    is_loader = any(isinstance(item, Batch) for item in graphs_in(first))
    return first[0] if is_loader else [*first, *itertools.islice(items, _GRAPHS - 1)]


def _batches_of(
    graphs: Any, levels: Mapping[str, str], follow_batch: Sequence[str], excluded: Sequence[str]
) -> Tuple[Batch, Batch]:
    """One to compare on, and one that is as full as those of a fit."""
    if not isinstance(graphs, (Data, HeteroData)):
        if not (hasattr(graphs, "__iter__") or hasattr(graphs, "__getitem__")):
            raise TypeError(f"check got a {type(graphs).__name__} as the graphs. Pass a dataset, a list or a loader.")
        graphs = peek("the graphs to check", graphs, lambda: _first_of(iter(graphs)))
    if padding_of(graphs) is not None:
        return graphs, graphs
    if not isinstance(graphs, BaseData) and any(isinstance(part, Batch) for part in graphs_in(graphs)):
        raise TypeError("check got tuples or dicts of batches that padlight did not pad. Pass their dataset.")
    if isinstance(graphs, (Data, HeteroData)):
        graphs = graphs.to_data_list() if isinstance(graphs, Batch) else [graphs]
    table = tabulate(graphs[:_GRAPHS], "the graphs to check", exclude_keys=excluded)
    checked = CheckedTable(table, settle_layout([table], levels, follow_batch))
    # More than half of each axis is padding, and the bounds leave room in a dense batch.
    used = np.arange(min(len(table), _USED))
    sizes = {axis: 2 * int(rows[used].sum()) + 5 for axis, rows in checked.counts.items()}
    sizes["graph"] = 2 if len(table) == 1 else sizes["graph"]
    tight = checked.bounds(used)
    bounds = Bounds({axis: width + 2 for axis, width in tight.widths.items()}, tight.max_degree + 2)
    every = np.arange(len(table))
    exact = {axis: int(rows.sum()) + 1 for axis, rows in checked.counts.items()}
    return padded_batch(checked, used, sizes, bounds), padded_batch(checked, every, exact, checked.bounds(every))


def _step_of(model: torch.nn.Module, call: Optional[Call], batch: Batch) -> Callable[[Any], Any]:
    """Return the model's own training step, or else a step whose loss is a weighted sum of the model's outputs."""
    own_step = getattr(model, "_step_to_check", lambda: None)() if call is None else None
    if own_step is not None:
        return own_step
    chosen = call or default_call(model, batch)

    def step(batch: Batch) -> Any:
        with on_real_rows(model, batch):
            outputs = [x for _, x in named_leaves(chosen(model, batch), "") if isinstance(x, Tensor)]
        flat = [x.flatten() for x in outputs if x.requires_grad]
        # Unequal weights, as a plain sum of normalised rows has no gradient.
        terms = [(x * torch.arange(x.size(0), dtype=x.dtype, device=x.device).cos()).sum() for x in flat]
        return {"loss": torch.stack(terms).sum() if terms else None, "outputs": outputs}

    return step


def default_call(model: torch.nn.Module, batch: Batch, asker: str = "check") -> Call:
    """Give ``forward`` the fields that its parameters name, or the whole batch. An error names the ``asker``."""
    if isinstance(batch, (list, tuple, dict)):
        return lambda model, batch: model(batch)
    parameters = list(inspect.signature(model.forward).parameters.values())
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    # In a heterogeneous batch, both `x_dict` and the `x` of a `to_hetero` model mean that field by type.
    by_type = isinstance(batch, HeteroData)
    keys = {p.name: p.name[:-5] if by_type and p.name.endswith("_dict") else p.name for p in named}
    if len(required) <= 1 and named and (named[0].name == "batch" or keys[named[0].name] not in batch):
        return lambda model, batch: model(batch)
    missing = [name for name in required if keys[name] not in batch]
    if missing or not named:
        raise TypeError(
            f"{asker} cannot tell what to give {type(model).__name__}.forward{f' as {missing}' if missing else ''}, "
            f"for the batch has {sorted(batch.keys())}. Pass call=lambda model, batch: model(batch.x, ...)."
        )
    names = [p.name for p in named if keys[p.name] in batch]
    if by_type:
        return lambda model, batch: model(**{name: batch.collect(keys[name], True) or batch[name] for name in names})
    return lambda model, batch: model(**{name: batch[name] for name in names})
