"""Padded batches with their masker, for loops without Lightning."""

import functools
from typing import Any, Dict, Mapping, Optional, Union

import torch
from torch_geometric.loader import DataLoader

from padlight.batching.budget import Budget, choose_budget, level_sizes, types_of
from padlight.batching.loading.micro_batches import CallShape, CombinedLoader
from padlight.batching.loading.padded_loader import PaddedLoader, Serving, check_loader_options
from padlight.batching.loading.planned_loader import Ranks
from padlight.batching.planning.oversized import Oversized, exceeding
from padlight.batching.planning.sizing import Part
from padlight.batching.planning.sources import open_sources
from padlight.batching.schema.field_names import LEVELS
from padlight.masking.maskers import NoMasker, PaddingMasker

DEFAULT_BATCH_SIZE = 32


def create_dataloader(
    dataset: Any,
    num_nodes: Union[int, Mapping[str, int], None] = None,
    options: Any = None,
    fixed_size: bool = True,
    collater_args: Optional[Mapping[str, Any]] = None,
    **kwargs: Any,
) -> Any:
    """A loader of padded batches that has a ``.masker`` and a ``.budget``.

    Args:
        dataset: A PyG or torch dataset, or a list of graphs.
        num_nodes: The padded node count, by type for ``HeteroData``. Sizes that are not given are chosen from the data.
        options: A ``poptorch.Options``. Each batch then combines the micro-batches of one call to an executor.
        fixed_size: False gives PyG's own ``DataLoader``, with a ``NoMasker``.
        collater_args: The padded ``num_edges`` and ``num_graphs``.
        **kwargs: ``batch_size``, ``shuffle`` (False by default), ``seed``, ``budget``, ``levels``, ``follow_batch``,
            ``exclude_keys`` and the loader options, as for ``PaddedDataModule``. Under ``torch.distributed`` the
            processes share the steps out, unless ``distributed=False``. ``oversized`` needs ``shuffle=True``, as it is
            for training only; the loader's ``num_oversized`` then has the count.
    """
    distributed = kwargs.pop("distributed", True)
    oversized = Oversized(kwargs.pop("oversized", "error"))
    if oversized.allowed and not (fixed_size and kwargs.get("shuffle")):
        raise ValueError(
            f"oversized={oversized.mode!r} is for a padded training loader, which has fixed_size=True and "
            "shuffle=True. Evaluation and prediction must see every graph whole: give them a budget that holds it."
        )
    call_shape = CallShape() if options is None else CallShape.of_options(options)
    if not fixed_size:
        if options is not None:
            raise ValueError("Got options with fixed_size=False, but PopTorch needs fixed sizes. Drop one of the two.")
        for name in ("seed", "budget", "levels"):
            kwargs.pop(name, None)
        stock = DataLoader(dataset, **{"batch_size": DEFAULT_BATCH_SIZE, **kwargs})
        stock.masker = NoMasker()
        return stock

    unknown = set(collater_args or ()) - {"num_edges", "num_graphs"}
    if unknown:
        raise ValueError(f"collater_args has {sorted(unknown)}. It takes num_edges and num_graphs.")
    named = {"num_nodes": num_nodes, **(collater_args or {})}
    fixed: Dict[str, int] = {}
    for level in LEVELS:
        if named.get(f"num_{level}s") is not None:
            fixed.update(level_sizes(level, named[f"num_{level}s"]))
    batch_size, budget = kwargs.pop("batch_size", None), kwargs.pop("budget", None)
    if budget is not None and fixed:
        raise ValueError("Got a budget as well as num_nodes or collater_args. Pass the sizes in one way.")
    shuffle, seed = kwargs.pop("shuffle", False), kwargs.pop("seed", None)
    fields = {name: kwargs.pop(name, None) for name in ("levels", "follow_batch", "exclude_keys")}
    loader_options = check_loader_options(kwargs)

    reading = {**fields, "num_workers": kwargs.get("num_workers", 0)}
    serve = functools.partial(_serving, dataset, reading, budget, batch_size, fixed, oversized.allowed)
    loader = PaddedLoader(serve, shuffle, seed, oversized, is_scored=shuffle, **loader_options)
    loader.masker, loader.ranks = PaddingMasker(), None if distributed else Ranks()
    loader.is_reused = True
    if seed is None and shuffle:
        loader.default_seed = int(torch.randint(2**31, ()))
    return CombinedLoader(loader, call_shape) if call_shape.per_call > 1 else loader


def _serving(
    dataset: Any,
    reading: Dict[str, Any],
    given: Optional[Budget],
    batch_size: Optional[int],
    fixed: Dict[str, int],
    lenient: bool,
    earlier: Optional[Budget],
) -> Serving:
    (source,) = open_sources({"the dataset": dataset}, **reading, blanks=types_of(given))
    if given is not None:
        return Serving(source, None, given, None, False)
    whole = Part(source, source.table.ids)
    if batch_size is None and not fixed:
        batch_size = DEFAULT_BATCH_SIZE
    graphs = _graphs_in(whole, fixed) if batch_size is None else batch_size
    budget = choose_budget([whole], graphs, fixed, lenient, earlier)
    return Serving(source, None, budget, batch_size, not fixed)


def _graphs_in(part: Part, fixed: Mapping[str, int]) -> int:
    """How many average graphs the ``fixed`` sizes hold."""
    counts = part.counts
    fits = ~exceeding(counts, fixed)
    means = {axis: counts[axis][fits].mean() for axis in fixed if axis in counts and fits.any()}
    graphs = min((fixed[axis] / mean for axis, mean in means.items() if mean), default=DEFAULT_BATCH_SIZE)
    return int(graphs) + 1
