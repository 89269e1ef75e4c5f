"""An entry of an earlier format is brought to today's form, and means the same when it is saved again."""

import copy
from pathlib import Path

import pytest
import torch

from padlight.checkpoints import FORMAT, add_to_entry, entry_of

from support import Module

TESTS = Path(__file__).parent
FORMAT_1, FORMAT_2 = TESTS / "cli/format_1/best.ckpt", TESTS / "cli/format_2/molecules/best.ckpt"


@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_an_earlier_entry_that_is_saved_again_keeps_its_split_and_its_way_of_reading_files(path):
    checkpoint = torch.load(path, weights_only=False)
    stored = copy.deepcopy(checkpoint["padlight"])
    before = entry_of(checkpoint)
    assert repr(checkpoint["padlight"]) == repr(stored)
    add_to_entry(checkpoint, copies={})
    after = entry_of(checkpoint)
    assert after["format"] == FORMAT and after["table_version"] == 1 and after["place"]["is_mid_step"] is False
    assert repr(after["split"]) == repr(before["split"]) and after["config"]["model_first"] == (path == FORMAT_1)


def test_the_earlier_names_of_keys_are_read():
    place = {"is_torn": True, "entropy": 5}
    entry = entry_of({"padlight": {"format": 3, "config": {"table_version": 1}, "place": place, "processes": [{}]}})
    assert entry["table_version"] == 1 and entry["place"]["is_mid_step"] and entry["processes"][0]["entropy"] == 5


def test_only_a_loaded_checkpoint_without_an_entry_counts_as_an_early_one():
    checkpoint = {}
    assert entry_of(checkpoint)["table_version"] == 1
    add_to_entry(checkpoint, copies={})
    assert "table_version" not in entry_of(checkpoint)


def test_a_module_refuses_a_later_format_whose_split_it_could_misread():
    with pytest.raises(ValueError, match="Upgrade padlight"):
        Module().on_load_checkpoint({"padlight": {"format": FORMAT + 1}})
