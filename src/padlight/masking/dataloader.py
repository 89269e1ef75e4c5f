"""Padded batches with their masker, for loops without Lightning."""

import functools
from typing import Any, Dict, Mapping, Optional, Union

import torch
from torch_geometric.loader import DataLoader

from padlight.batching.budget import DEFAULT_BATCH_SIZE, Budget, as_budget, level_sizes
from padlight.batching.loading.dataset_cache import DatasetCache, ServedGraphs
from padlight.batching.loading.micro_batches import CallShape, CombinedLoader
from padlight.batching.loading.options import check_loader_options
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.loading.planned_loader import Ranks
from padlight.batching.planning.drawing import Drawing
from padlight.batching.planning.oversized import Oversized
from padlight.batching.planning.sizing import GraphSubset
from padlight.batching.planning.sources import Graphs, ReadOptions
from padlight.batching.schema.field_names import LEVELS
from padlight.masking.maskers import NoMasker, PaddingMasker


def create_dataloader(
    dataset: Graphs,
    num_nodes: Union[int, Mapping[str, int], None] = None,
    options: Any = None,
    fixed_size: bool = True,
    collater_args: Optional[Mapping[str, Any]] = None,
    **kwargs: Any,
) -> Any:
    """Make a loader of padded batches, for a loop of your own or to pass to a Trainer.

    Args:
        dataset: A PyG or torch dataset, or a list of graphs.
        num_nodes: The padded node count, by type for ``HeteroData``. Sizes that are not given are chosen from the data.
        options: A ``poptorch.Options``. Each batch then combines the micro-batches of one call to an executor.
        fixed_size: False gives PyG's own ``DataLoader``, with a ``NoMasker``.
        collater_args: The padded ``num_edges`` and ``num_graphs``.
        **kwargs: ``batch_size``, ``shuffle`` (False by default), ``seed``, ``budget``, ``levels``, ``follow_batch``,
            ``exclude_keys``, ``sampler``, ``drop_last`` and the loader options, as for ``PaddedDataModule``.
            Under ``torch.distributed`` the
            processes share the steps out, unless ``distributed=False``. ``oversized`` needs ``shuffle=True``, as it is
            for training only; the loader's ``num_oversized`` then has the count.

    Returns:
        An iterable of batches like those of ``pad``. Its ``budget`` has their sizes, and its ``masker`` zeroes their
        padding rows.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import create_dataloader
        >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3, 4, 5)]
        >>> loader = create_dataloader(graphs, batch_size=2)
        >>> all(len(batch.x) == loader.budget.num_nodes for batch in loader)
        True
        >>> sum(int(batch.node_mask.sum()) for batch in loader)
        14
    """
    distributed = kwargs.pop("distributed", True)
    oversized = Oversized(kwargs.pop("oversized", "error"))
    if oversized.allowed and not (fixed_size and (kwargs.get("shuffle") or kwargs.get("sampler") is not None)):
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

    fixed_sizes = _fixed_sizes(num_nodes, collater_args or {})
    batch_size = kwargs.pop("batch_size", None)
    budget = as_budget(kwargs.pop("budget", None))
    if budget is not None and fixed_sizes:
        raise ValueError("Got a budget as well as num_nodes or collater_args. Pass the sizes in one way.")
    if batch_size is None and not fixed_sizes:
        batch_size = DEFAULT_BATCH_SIZE
    shuffle = kwargs.pop("shuffle", False)
    drawing = Drawing(kwargs.pop("sampler", None), kwargs.pop("drop_last", False))
    if shuffle and drawing.sampler is not None:
        raise ValueError("Got a sampler and shuffle=True, but the sampler decides the order. Drop one of the two.")
    random_seed = kwargs.pop("seed", None)
    fields = {name: kwargs.pop(name, None) for name in ("levels", "follow_batch", "exclude_keys")}
    loader_options = check_loader_options(kwargs)

    reading = ReadOptions(**fields, num_workers=loader_options.get("num_workers", 0))
    serve = functools.partial(_serve, dataset, reading, budget, batch_size, fixed_sizes, oversized.allowed, drawing)
    loader = PaddedLoader(serve, shuffle, random_seed, oversized, is_scored=shuffle, **loader_options)
    loader.masker = PaddingMasker()
    loader.ranks = None if distributed else Ranks()
    loader.is_reused = True
    if random_seed is None and (shuffle or drawing.sampler is not None):
        loader.default_random_seed = int(torch.randint(2**31, ()))
    return CombinedLoader(loader, call_shape) if call_shape.per_call > 1 else loader


def _fixed_sizes(num_nodes: Union[int, Mapping[str, int], None], collater_args: Mapping[str, Any]) -> Dict[str, int]:
    """Return the padded sizes that the user has given, by axis."""
    unknown = set(collater_args) - {"num_edges", "num_graphs"}
    if unknown:
        raise ValueError(f"collater_args has {sorted(unknown)}. It takes num_edges and num_graphs.")
    given = {"num_nodes": num_nodes, **collater_args}
    sizes: Dict[str, int] = {}
    for level in LEVELS:
        if given.get(f"num_{level}s") is not None:
            sizes.update(level_sizes(level, given[f"num_{level}s"]))
    return sizes


def _serve(
    dataset: Graphs,
    reading: ReadOptions,
    given: Optional[Budget],
    batch_size: Optional[int],
    fixed_sizes: Mapping[str, int],
    without_outliers: bool,
    drawing: Drawing,
    earlier: Optional[Budget],
) -> ServedGraphs:
    """Read the whole dataset for its loader, whose budget so far is ``earlier``."""
    cache = DatasetCache(fixed_sizes, chosen=earlier if given is None else None, batch_size=batch_size)
    budget = earlier if given is None else given
    cache = cache.read({"the dataset": dataset}, budget, reading)
    (source,) = cache.sources.values()
    subset = GraphSubset(source, source.table.ids, drawing=drawing.over(source, source.table.ids))
    cache, budget = cache.settle_budget(budget, [subset], batch_size, without_outliers)
    return cache.serve(source, None, budget)._replace(drawing=subset.drawing)
