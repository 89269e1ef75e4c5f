"""Predictions as files."""

import csv
import glob
import re
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple, Union

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from torch import Tensor
from torch.utils.data import IterableDataset

from padlight.batching.loading.micro_batches import planned
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.schema.field_names import fields_of
from padlight.batching.schema.trees import column_name, keyed_leaves
from padlight.datasets.table import TableDataset
from padlight.sampling.loader import SampledLoader
from padlight.sampling.seeds import LinkSeeds
from padlight.training.modules.predictions import Predictions
from padlight.training.modules.table_task import Column

Columns = Dict[str, Any]  # Tensors and lists, with equally many rows.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_NEGATIVE = re.compile(r"-[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")


def check_request(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".csv", ".pt") or path.is_dir():
        raise ValueError(f"Got --output {path}. Name a file that ends in .csv or .pt.")
    if not overwrite:
        refuse_to_replace([path, *path.parent.glob(f"{glob.escape(path.stem)}.output*{path.suffix}")])


def refuse_to_replace(paths: Sequence[Path]) -> None:
    for path in filter(Path.exists, paths):
        raise FileExistsError(f"{path} exists. Name another file, or pass --overwrite to replace it.")


def check_fields(loader: object, fields: Sequence[str]) -> None:
    _identities(planned(loader), torch.tensor([0]), fields)


def write_predictions(
    path: Path,
    found: Predictions,
    loader: object,
    fields: Optional[Sequence[str]],
    overwrite: bool,
    nodes: Sequence[str],
) -> List[Path]:
    """Write one file, or one for each output if their rows differ. ``nodes`` has the user's own ids, if any."""
    outputs = _flattened("output", *found)
    first = outputs[0][2]
    is_one = len(outputs) == 1 or all(i is not None and first is not None and i.equal(first) for *_, i in outputs)
    written, empty = [], torch.as_tensor(getattr(planned(loader), "empty_graphs", ()), dtype=torch.long)
    check_request(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    for group in [outputs] if is_one else [[output] for output in outputs]:
        ids, extra = _identities(planned(loader), group[0][2], fields)
        own = {"source_id": "source", "target_id": "target"} if "source" in ids else {"id": "index"}
        ids.update({name: [nodes[i] for i in ids[key].tolist()] for name, key in own.items() if nodes and key in ids})
        if len(empty) and group[0][2] is None:
            raise ValueError(
                f"The graphs {empty.tolist()} have no nodes, and their rows cannot be found in the output of a "
                "hand-written predict_step. Leave them out of the dataset."
            )
        blank = torch.isin(group[0][2], empty) if len(empty) and group[0][2] is not None else None
        columns = {**ids, **{name: _without_numbers(values, blank) for name, values, _ in group}}
        columns.update({f"field_{key}" if key in columns else key: values for key, values in extra.items()})
        written.append(path if is_one else path.with_name(f"{path.stem}.{group[0][0]}{path.suffix}"))
        save_columns(columns, written[-1])
    return written


def write_beside_input(path: Path, found: Predictions, dataset: TableDataset, targets: Mapping[str, Column]) -> None:
    """Write each row of the input file with its predictions, which are empty if the row was skipped."""
    sheet, columns = dataset.sheet, {}  # type: Any, Columns
    for name, cells in zip(sheet.header, sheet.cells.T.tolist()):
        while name in columns:
            name += "_"
        columns[name] = cells
    outputs = [(name, found.output[name].cpu(), found.index[name]) for name in targets] or _flattened("output", *found)
    for name, output, index in outputs:
        if index is None or not isinstance(output, Tensor) or not index.equal(torch.arange(len(dataset.rows))):
            raise ValueError(
                f"--input needs one row of {name} for each row of its file, from the provided predict_step."
            )
        classes = targets[name].classes if targets else []
        output = output if output.is_floating_point() else output.double()
        values = output.new_full((len(sheet.cells), *output.shape[1:]), torch.nan)
        values[torch.from_numpy(dataset.rows)] = output.softmax(1) if classes else output
        named: Columns = {"": values.squeeze(-1) if values.dim() > 1 else values}
        if classes:
            best = zip(values.argmax(1).tolist(), values.isnan().any(1).tolist())
            named = {"": ["" if is_blank else classes[place] for place, is_blank in best]}
            named.update({f"_{each}": values[:, place].clone() for place, each in enumerate(classes)})
        while any(name + suffix in columns for suffix in named):
            name = f"predicted_{name}"
        columns.update({name + suffix: part for suffix, part in named.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    save_columns(columns, path)


def save_columns(columns: Columns, path: Union[Path, str]) -> None:
    (torch.save if Path(path).suffix.lower() == ".pt" else _save_csv)(columns, path)


def _without_numbers(values: object, rows: Optional[Tensor]) -> object:
    if rows is None or not isinstance(values, Tensor):
        return values
    values = values.clone() if values.is_floating_point() else values.double()
    return values.index_fill_(0, rows.nonzero()[:, 0], torch.nan)


def _flattened(name: str, output: object, index: object) -> List[Tuple[str, Any, Optional[Tensor]]]:
    def is_column(item: object) -> bool:
        return not isinstance(item, (dict, tuple))

    indices = dict(keyed_leaves(index, is_column))
    return [
        (column_name(name, keys), column.cpu() if isinstance(column, Tensor) else column, indices.get(keys))
        for keys, column in keyed_leaves(output, is_column)
        if column is not None
    ]


def _identities(loader: object, index: Optional[Tensor], fields: Optional[Sequence[str]]) -> Tuple[Columns, Columns]:
    """The columns that say which row is which, and those of the ``fields``."""
    ids: Columns = {} if index is None else {"index": index}
    if index is not None and isinstance(loader, SampledLoader):
        if isinstance(loader.seeds, LinkSeeds):
            ids["source"], ids["target"] = loader.seeds.pairs[:, index]
    elif index is not None and len(index.unique()) < len(index):
        ids["row"] = torch.arange(len(index)) - torch.searchsorted(index, index)
    if index is None or not isinstance(loader, PaddedLoader) or isinstance(loader.source.dataset, IterableDataset):
        if fields:
            raise ValueError("--fields needs a dataset of graphs with an index, and the provided predict_step.")
        return ids, {}
    return ids, _graph_fields(loader, index.tolist(), fields)


def _graph_fields(loader: PaddedLoader, index: List[int], fields: Optional[Sequence[str]]) -> Columns:
    dataset = loader.source.dataset
    known = [key for key, field in loader.source.layout.fields.items() if field.level == "graph" and type(key) is str]
    if fields is None:
        first = fields_of(dataset[index[0]])
        fields = [key for key in known if isinstance(first[key], str)]
    if not set(fields) <= set(known):
        raise ValueError(f"Got --fields {list(fields)}, but the graph-level fields are {known}.")
    if set(fields) & set(loader.source.drawn):
        loader.source.require_free_reads("for --fields")
    values = {}
    for number in dict.fromkeys(index) if fields else ():
        graph = fields_of(dataset[number])
        values[number] = {key: graph[key] for key in fields}
    columns = {key: [values[number][key] for number in index] for key in fields}
    return {k: torch.stack([v.flatten() for v in c]) if isinstance(c[0], Tensor) else c for k, c in columns.items()}


def _save_csv(columns: Columns, path: Union[Path, str]) -> None:
    header, cells = [], []
    for name, values in columns.items():
        if isinstance(values, Tensor):
            values = values.float() if values.dtype == torch.bfloat16 else values
            parts = [[v if v == v else None for v in part] for part in values.reshape(len(values), -1).numpy().T]
        else:
            parts = [[value if isinstance(value, (int, float)) else _as_text(str(value)) for value in values]]
        header += [name] if len(parts) == 1 else [f"{name}_{number}" for number in range(len(parts))]
        cells += parts
    with get_filesystem(path).open(str(path), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([map(_as_text, header), *zip(*cells)])


def _as_text(text: str) -> str:
    """Escape text that a spreadsheet would run as a formula, and a leading apostrophe, so that this can be undone."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and not _NEGATIVE.fullmatch(text) else text
