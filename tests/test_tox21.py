import re
import runpy
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch

EXAMPLE = Path(__file__).parents[1] / "examples" / "tox21.py"


def auroc(scores, labels):
    """The chance that a positive outranks a negative. A missing label is neither."""
    return ((scores[labels == 1, None] - scores[labels == 0]).sign().mean() + 1) / 2


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.filterwarnings("ignore:Skipping molecule")
def test_the_example_stops_early_and_reports_the_auroc_of_the_labelled_entries(public_data, monkeypatch, capsys):
    pytest.importorskip("rdkit")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.
    trainer = runpy.run_path(str(EXAMPLE))["main"]([public_data("tox21")])
    # Testing the best checkpoint has restored the callback's own count to that of the best epoch.
    assert int(re.findall(r"Stopped after (\d+) epochs", capsys.readouterr().out)[0]) < trainer.max_epochs
    whole = Batch.from_data_list(list(trainer.datamodule.test_dataloader().dataset))
    assert whole.y.isnan().float().mean() > 0.1
    with torch.no_grad():
        expected = torch.stack(list(map(auroc, trainer.lightning_module.eval()(whole).T, whole.y.T))).mean().item()
    # In float32, rounding can swap two close scores.
    assert trainer.callback_metrics["test_auroc"].item() == pytest.approx(expected, abs=1e-4)
    assert expected > 0.78  # Seeds 0 to 2 give 0.80 to 0.86.
