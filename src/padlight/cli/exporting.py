"""``padlight export``: a checkpoint's model as a file that runs without padlight."""

import inspect
from pathlib import Path
from typing import Any, Dict, Iterator, Optional

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.cli.messages import without_info_logs
from padlight.cli.stored import names_a_file, open_checkpoint, take_weights
from padlight.cli.writing import refuse_to_replace
from padlight.exporting.export import export
from padlight.exporting.formats import require_format
from padlight.training.datamodules.base import SPLITS, PaddedDataBase
from padlight.training.modules.mixin import MaskedStepMixin


def add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=str, required=True, help="The file to write: .onnx or .pt2.")
    about = "Fixed sizes, as in '{num_nodes: 512, num_edges: 1024, num_graphs: 33}'. By default any batch size runs."
    parser.add_argument("--budget", type=Optional[Dict[str, Any]], help=about)
    parser.add_argument("--overwrite", action="store_true", help="Replace a file that exists.")


def check_export(options: Namespace) -> None:
    """Refuse what can be refused before the data is read."""
    if not names_a_file(str(options["ckpt_path"])):
        raise ValueError(f"export got --ckpt_path {options['ckpt_path']}. Name a .ckpt file.")
    require_format(Path(options["output"]))
    if not options["overwrite"]:
        refuse_to_replace([Path(options["output"])])
    _budget(options["budget"])


def export_run(trainer: Trainer, model: LightningModule, data: LightningDataModule, options: Namespace) -> None:
    """Export what ``predict`` would run, and print what the file takes and returns."""
    if not isinstance(data, PaddedDataBase):
        raise TypeError(f"export needs one of padlight's datamodules, but data is a {type(data).__name__}.")
    for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
        for owner, base in ((model, LightningModule), (data, LightningDataModule)):
            if is_overridden(hook, owner, base) and not getattr(owner, hook).__module__.startswith("padlight."):
                raise ValueError(
                    f"{type(owner).__name__}.{hook} may change a batch, and the file would leave that out. Move the "
                    "change into forward, or use padlight.export with a call that makes it."
                )
    take_weights(model, trainer, open_checkpoint(str(options["ckpt_path"]), options["weights_only"]))
    call = _own_predict_step if _has_own_predict_step(model) else lambda module, batch: module(batch)
    path, budget = options["output"], _budget(options["budget"])
    exported = export(model, _batches(trainer, data), path, call, budget=budget, overwrite=options["overwrite"])
    print(f"Wrote {path}, which gives the model's results on the batches that were tried.")
    for title, tensors in (("Inputs", exported.inputs), ("Outputs", exported.outputs)):
        print(f"{title}:", *(f"  {name}: {shape}" for name, shape in tensors.items()), sep="\n")
    for name, column in getattr(model, "columns", {}).items():
        if column.classes:
            print(f"output_{name} has the logits of the classes {column.classes}.")


def _budget(sizes: Optional[Dict[str, Any]]) -> Optional[Budget]:
    if sizes is not None and sizes.keys() - {"extra"} != {"num_nodes", "num_edges", "num_graphs"}:
        raise ValueError(f"--budget names {list(sizes)}. Give it num_nodes, num_edges and num_graphs.")
    return None if sizes is None else Budget(**sizes)


def _has_own_predict_step(model: LightningModule) -> bool:
    provided = (LightningModule.predict_step, inspect.unwrap(MaskedStepMixin.predict_step))
    return inspect.unwrap(type(model).predict_step) not in provided


def _own_predict_step(module: LightningModule, batch: Batch) -> object:
    step = inspect.unwrap(type(module).predict_step)
    return step(module, batch, *([0] if len(inspect.signature(step).parameters) > 2 else []))


def _batches(trainer: Trainer, data: PaddedDataBase) -> Iterator[Batch]:
    """Batches of the split that is nearest to prediction, in the precision of the fit."""
    data.prepare_data()
    with without_info_logs():
        data.setup("predict")
        loader = data._served(next(filter(data._has, reversed(SPLITS))))
    is_double = trainer.precision == "64-true"
    for batch in loader:
        yield batch.apply(lambda x: x.double() if x.is_floating_point() else x) if is_double else batch
