"""Recommenders and relational models, against stock PyG on the whole graph cut at each seed's time."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F
from torch_geometric import transforms as T
from torch_geometric.nn import GraphSAGE, HeteroConv, LightGCN, SAGEConv, global_mean_pool
from torch_geometric.utils import trim_to_layer

import padlight
from padlight import PaddedLinkDataModule, PaddedNodeDataModule

from process_support import in_two_processes
from sampling_support import BOUGHT, BUYS, Batches, assert_stock_trains_alike, combinations, shop, slow, timed_graph
from support import RUNTIMES, Module, close, count_traces, sgd, trainer

ALL = {"num_neighbors": [-1, -1], "time_attr": "time"}
USERS, TIMES, LABELS = torch.arange(22) % 14, torch.arange(22) * 7 % 20, torch.linspace(-1, 1, 22).double()
TRACED = [slow("static"), slow("emulator")]


class ByLoss(padlight.MaskedStepMixin, L.LightningModule):
    """``net`` gives a loss for each seed."""

    def __init__(self, net):
        super().__init__()
        self.net = net.double()

    def training_step(self, batch, batch_idx):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return sgd(self.parameters())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(HeteroConv({kind: SAGEConv(4, 4) for kind in (BUYS, BOUGHT)}) for _ in range(2))

    def forward(self, x, edges, hops=None):
        for layer, conv in enumerate(self.convs):
            x, edges, _ = trim_to_layer(layer, *hops, x, edges) if hops else (x, edges, None)
            x = {kind: rows.tanh() for kind, rows in conv(x, edges).items()}
        return x

    def on(self, batch):
        return self(batch.x_dict, batch.edge_index_dict, (batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict))


class Relational(Layers):
    """As RelBench's model, it gives each row its age."""

    def forward_at(self, data, user, time):
        x = {**data.x_dict, "item": data["item"].x + (time - data["item"].time)[:, None].double() / 20}
        exists = data["item"].time[data[BUYS].edge_index[1]] <= time
        return super().forward(x, {kind: edges[:, exists] for kind, edges in data.edge_index_dict.items()})["user"][
            user
        ]

    def forward(self, batch):
        seed_time, items = batch["user"].seed_time, batch["item"]
        x = {**batch.x_dict, "item": items.x + (seed_time[items.batch] - items.time)[:, None].double() / 20}
        hops = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        return super().forward(x, batch.edge_index_dict, hops)["user"][: seed_time.size(0)].sum(1)


def labelled(labels):
    def attach(sample):
        sample["user"].y = labels[sample["user"].input_id]
        return sample

    return attach


def relational(**options):
    splits = {"input_val_nodes": ("user", USERS[:9]), "input_val_time": TIMES[:9] + 1}
    splits.update(input_pred_nodes=("user", USERS), input_pred_time=TIMES)
    transform = {"train": labelled(LABELS), "val": labelled(-LABELS)}
    options = {**ALL, "batch_size": 8, "transform": transform, **splits, **options}
    served = PaddedNodeDataModule(shop(level="node"), ("user", USERS), input_train_time=TIMES, **options)
    torch.manual_seed(0)
    return Module(Relational(), padlight.Target("y", "node", nn.MSELoss(), store="user")), served


def outputs_at(net, data, places, shift=0):
    return torch.stack([net.forward_at(data, USERS[place], TIMES[place] + shift).sum() for place in places])


def relational_losses(data):
    def losses(net, batch):
        places = batch["user"].input_id[: batch["user"].batch_size]
        return (outputs_at(net, data, places) - LABELS[places]) ** 2

    return losses


@pytest.mark.parametrize("runtime", ["eager", *TRACED])
def test_nodes_at_several_times_train_and_predict_as_on_the_cut_graph(runtime):
    (module, served), batches = relational(), Batches()
    stock, run = copy.deepcopy(module.net), trainer(runtime, callbacks=[batches], num_sanity_val_steps=0)
    run.fit(module, served)
    assert_stock_trains_alike(module.net, stock, batches.calls, relational_losses(served.data))
    expected = F.mse_loss(outputs_at(stock, served.data, range(9), shift=1), -LABELS[:9])
    close(module.metric_results["val_loss"], expected.detach())
    found = padlight.collect(run.predict(module, served))
    close(tuple(found), (outputs_at(stock, served.data, range(22)).detach(), USERS))


class Ranking(Layers):
    def losses(self, h, source, liked, others):
        scores = (h["user"][source, None] * (h["item"][liked, None] - h["item"][others])).sum(-1)
        return -F.logsigmoid(scores).mean(-1)

    def forward(self, batch):
        h, items = super().forward(batch.x_dict, batch.edge_index_dict), batch["item"]
        return self.losses(h, batch["user"].src_index, items.dst_pos_index, items.dst_neg_index)


def ranking(**options):
    data = shop(purchases=30)
    links = {"input_train_time": data[BUYS].time - 1, "neg_sampling": {"mode": "triplet", "amount": 2}}
    torch.manual_seed(0)
    return ByLoss(Ranking()), PaddedLinkDataModule(data, BUYS, **{**ALL, "batch_size": 12, **links, **options})


def ranking_losses(data):
    def losses(net, batch):
        items, found = batch["item"], []
        for place, others in zip(batch[BUYS].input_id, items.n_id[items.dst_neg_index]):
            before = data[BUYS].time < data[BUYS].time[place]
            h = Layers.forward(net, data.x_dict, {kind: each[:, before] for kind, each in data.edge_index_dict.items()})
            found.append(net.losses(h, *data[BUYS].edge_index[:, place, None], others[None]))
        return torch.cat(found)

    return losses


@pytest.mark.parametrize("runtime", ["eager", *TRACED])
def test_triplets_train_as_on_the_cut_graph(runtime):
    (module, served), batches = ranking(), Batches()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[batches], max_epochs=1).fit(module, served)
    assert_stock_trains_alike(module.net, stock, batches.calls, ranking_losses(served.data))


class Trimmed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn = GraphSAGE(4, 5, 2)

    def forward(self, batch):
        hops = batch.num_sampled_nodes, batch.num_sampled_edges
        h = self.gnn(batch.x, batch.edge_index, None, None, None, None, *hops)[: batch.batch_size]
        return h.square().sum(1) * global_mean_pool(batch.x, batch.batch).sum(1) * batch.seed_time / 20


class Light(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn = LightGCN(20, 4, 2)

    def forward(self, batch):
        h = self.gcn.get_embedding(batch.edge_index)
        return -F.logsigmoid((h[batch.src_index] * (h[batch.dst_pos_index] - h[batch.dst_neg_index])).sum(1))


class Linked(nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn = GraphSAGE(4, 5, 2)

    def forward(self, batch):
        h, (source, target) = self.gnn(batch.x, batch.edge_index), batch.edge_label_index
        return ((h[source] * h[target]).sum(1) - batch.edge_label) ** 2


def homogeneous(name):
    data, by_time = timed_graph(), {"time_attr": "time", "input_train_time": "time", "num_neighbors": [3, 2]}
    links = {"batch_size": 24, "neg_sampling_ratio": 0.5, "num_neighbors": [2, 2]}
    options = {
        "full": {"batch_size": 24, "loader": "full", "neg_sampling": "triplet"},
        "last": {**links, **by_time, "temporal_strategy": "last", "subgraph_type": "bidirectional"},
        "induced": {**links, "subgraph_type": "induced", "transform": T.AddSelfLoops()},
    }
    torch.manual_seed(0)
    if name == "trimmed":
        served = PaddedNodeDataModule(timed_graph(level="node"), batch_size=7, **by_time)
        return ByLoss(Trimmed()), served
    return ByLoss(Light() if name == "full" else Linked()), PaddedLinkDataModule(data, **options[name])


@pytest.mark.parametrize(
    "runtime, name", combinations(RUNTIMES[1:], ["trimmed", "full", "last", "induced"], quick=[("static", "full")])
)
def test_one_trace_that_nothing_looks_into_trains_as_stock_does(runtime, name, monkeypatch):
    (module, served), batches, traces = homogeneous(name), Batches(), count_traces(monkeypatch)
    stock, eager = copy.deepcopy(module.net), copy.deepcopy(module)
    trainer(callbacks=[batches]).fit(eager, served)
    trainer(runtime).fit(module, served)
    assert_stock_trains_alike(module.net, stock, batches.calls, lambda net, batch: net(batch))
    assert len(traces) <= 1


@pytest.mark.parametrize(
    "runtime, make",
    [slow("eager", ranking), slow("eager", relational), slow("static", lambda **_: homogeneous("full"))],
    ids=["triplets", "transformed", "full"],
)
def test_a_fit_resumes_exactly_inside_an_epoch(runtime, make, tmp_path):
    (whole, served), (resumed, again) = make(num_neighbors=[2, 2]), make(num_neighbors=[2, 2])
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(runtime, callbacks=[saving], enable_checkpointing=True).fit(whole, served)
    trainer(runtime).fit(resumed, again, ckpt_path=tmp_path / "step=4.ckpt")
    close(resumed.state_dict(), whole.state_dict(), 0)
    if make is ranking:
        with pytest.raises(ValueError, match="training data has changed"):
            trainer().fit(*ranking(input_train_time="time"), ckpt_path=tmp_path / "step=4.ckpt")


def test_a_fit_from_before_batch_size_counted_for_the_whole_graph_goes_on_in_one_step(tmp_path):
    def served(**options):
        return PaddedLinkDataModule(timed_graph(), loader="full", neg_sampling_ratio=1, **options)

    first, run, anew, given = trainer(max_epochs=1), trainer(max_epochs=3), trainer(max_epochs=1), served(batch_size=32)
    first.fit(ByLoss(Linked()), served())
    first.save_checkpoint(tmp_path / "old.ckpt")
    checkpoint = torch.load(tmp_path / "old.ckpt")
    del checkpoint["padlight"]["split"]["ignores_batch_size"]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    run.fit(ByLoss(Linked()), given, ckpt_path=tmp_path / "old.ckpt")
    anew.fit(ByLoss(Linked()), given)
    assert (run.global_step, anew.global_step) == (1 + 2, 3)


@pytest.mark.cuda
@pytest.mark.parametrize("runtime", ["cuda eager", "cuda"])
def test_a_graph_that_fits_a_gpu_is_sampled_there_as_on_the_host(runtime):
    (module, served), (expected, on_host) = ranking(num_neighbors=[2, 2]), ranking(num_neighbors=[2, 2])
    trainer(runtime).fit(module, served)
    trainer().fit(expected, on_host)
    assert served.train_dataloader().batcher.sampler.neighbors.device.type == "cuda"
    close(module.state_dict(), expected.state_dict())


def train_in_two(runtime):
    for make, losses in ((relational, relational_losses), (ranking, ranking_losses)):
        (module, served), batches = make(), Batches()
        strategy = {"strategy": DDPStrategy(find_unused_parameters=True)} if runtime == "eager" else {}
        stock, calls = copy.deepcopy(module.net), [None, None]
        trainer(runtime, devices=2, max_epochs=1, callbacks=[batches], limit_val_batches=0, **strategy).fit(
            module, served
        )
        torch.distributed.all_gather_object(calls, batches.calls)
        updates = [[batch for (batch,) in each if batch["user"].num_nodes] for each in zip(*calls)]
        assert list(map(len, updates)) == [2, 1]
        assert_stock_trains_alike(module.net, stock, updates, losses(served.data))


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_two_processes_train_as_one_on_the_cut_graph(runtime):
    in_two_processes(train_in_two, runtime)
