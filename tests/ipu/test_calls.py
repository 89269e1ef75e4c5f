"""What the runtime asks of PopTorch, seen through the test double."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from padlight import PaddedDataModule, compat

from ipu_support import Calls, Ipu
from support import Net

IPU = Ipu("double")


def fit(strategy=None, net=None, **options):
    train, module = IPU.graphs(40), IPU.module(net)
    run = IPU.trainer(strategy, **options)
    run.fit(module, PaddedDataModule(train, train, batch_size=4))
    return run, module


def test_weights_come_down_only_for_validation_and_executors_are_destroyed(double):
    fit(max_epochs=3)
    assert double.calls["compile"] == 2 and double.calls["download"] == 3
    assert double.calls["upload"] == 6  # Once for each turn on the IPUs.
    assert [executor.destroyed for executor in double.executors] == [True, True]


def test_executors_are_destroyed_after_an_error(double):
    with pytest.raises(ZeroDivisionError):
        fit(callbacks=[LambdaCallback(on_validation_batch_end=lambda *_: 1 / 0)])
    assert [executor.destroyed for executor in double.executors] == [True, True]


def test_evaluation_fills_its_calls(double):
    run, _ = fit({"device_iterations": 2}, devices=2, max_epochs=1)
    assert double.calls["call"] == 3 + -(-run.num_val_batches[0] // 4)


def test_a_users_options_are_kept_and_left_unchanged(through_poptorch):
    ipu, poptorch = through_poptorch, pytest.importorskip("poptorch")
    options = poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(2)
    train, module, calls = ipu.graphs(48), ipu.module(), Calls()
    stock = copy.deepcopy(module.net)
    strategy = {"training_options": options, "inference_options": poptorch.Options().deviceIterations(3)}
    run = ipu.trainer(strategy, callbacks=[calls])
    run.fit(module, PaddedDataModule(train, train, batch_size=4))
    assert run.global_step == 2 * -(-len(run.datamodule.train_dataloader()) // 4)
    ipu.assert_stock_agrees(calls, module, stock, train)
    assert not options.exists("random_seed") and options.deviceIterations(1).device_iterations == 1


def test_options_that_contradict_the_trainer_are_refused(double):
    with pytest.raises(ValueError, match="devices is 2, but training_options sets it to 4"):
        fit({"training_options": double.Options().replicationFactor(4)}, devices=2)
    options = double.Options()
    options.Training.gradientAccumulation(2)
    with pytest.raises(ValueError, match="inference_options sets gradientAccumulation"):
        fit({"inference_options": options})


def test_the_cache_the_reports_and_the_seed_reach_the_executors(double, tmp_path):
    seeded = double.Options().randomSeed(7)
    fit({"cache_dir": tmp_path / "cache", "report_dir": tmp_path, "training_options": seeded}, max_epochs=1)
    training, inference = (executor.options for executor in double.executors)
    assert training.cache == inference.cache == str(tmp_path / "cache")
    assert (training.reports, inference.reports) == (str(tmp_path / "training_0"), str(tmp_path / "inference_1"))
    assert training.random_seed == 7 != inference.random_seed
    assert double.scopes[:4] == ["net", "conv", "lin", "/lin"] and double.scopes[-1] == "/net"


def test_seeding_the_device_leaves_the_hosts_generator_alone(double):
    module, data = IPU.module(), PaddedDataModule(IPU.graphs(8))
    before = torch.get_rng_state()
    IPU.trainer().fit(module, data)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pipeline_starts_a_block_on_each_ipu(double):
    stages = ["net.node_norm", "net.graph_head", "net.edge_head"]
    _, module = fit({"pipeline": stages}, Net(), accumulate_grad_batches=7, max_epochs=1)
    assert double.scopes == [0, 1, 2, 3]
    assert [executor.options.device_iterations for executor in double.executors] == [1, 4]
    double.scopes.clear()
    module(next(iter(module.trainer.datamodule.val_dataloader())))
    assert double.scopes == []


@pytest.mark.skipif(not compat.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
@pytest.mark.parametrize("strategy, expected", [({}, 128), ({"loss_scaling": 8}, 8)])
def test_half_precision_sends_half_and_scales_in_the_optimizer(double, strategy, expected):
    fit(strategy, precision="16-true", max_steps=1)
    executor = double.executors[0]
    assert executor.optimizer.loss_scaling == expected
    _, *fields, counts = executor.inputs
    assert {tensor.dtype for tensor in fields if tensor.is_floating_point()} == {torch.float16}
    assert counts.dtype == torch.float32  # Half precision cannot count past 2,048.
    assert {parameter.dtype for parameter in executor.model.parameters()} == {torch.float16}
