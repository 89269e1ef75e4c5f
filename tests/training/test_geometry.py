"""Models of distances, angles and meshes through real Trainers, against stock, unpadded, eager PyG in float64."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv, global_add_pool, global_mean_pool

from padlight import Budget, PaddedDataModule, Target, collect, create_dataloader

from sampling_support import slow
from support import Module, Steps, Stream, assert_stock_agrees, close, graph_loss, trainer

RUNTIMES = [slow("eager"), "static"]


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Conformer(Data):
    """PyG caches batch classes by name, so no other test or example may use this one."""

    def __inc__(self, key, value, *args, **kwargs):
        if key in ("triplet_index", "idx_kj", "idx_ji"):
            return self.num_edges
        return super().__inc__(key, value, *args, **kwargs)


def molecule(size, number):
    """The first atom is at the origin, so copies of real atoms can coincide."""
    pos = normal(size, 3)
    edges = (~torch.eye(size, dtype=torch.bool)).nonzero().t()
    fields = {"x": normal(size, 4), "y": normal(1, 1), "force": normal(size, 3), "number": number}
    return Conformer(pos=pos - pos[0], edge_index=edges, **fields)


def molecules(count):
    return [molecule(1 + number % 5, number) for number in range(count)]


def lengths_and_units(batch):
    row, col = batch.edge_index
    vector = batch.pos[col] - batch.pos[row]
    length = vector.square().sum(1, keepdim=True).sqrt()
    return length, vector / length


class Potential(nn.Module):
    """Has no guard against a zero length or an empty graph, both of which padding may have."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.arange(1.0, 4.0) * math.pi / 5)
        self.filter, self.correction = nn.Linear(3, 4), nn.Linear(8, 1)
        self.head = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, batch):
        row, col = batch.edge_index
        length, unit = lengths_and_units(batch)
        message = batch.x[row] * self.filter((self.frequencies * length).sin() / length)
        vectors = batch.x.new_zeros(len(batch.x), 4, 3).index_add(0, col, message[:, :, None] * unit[:, None])
        h = torch.cat([batch.x.index_add(0, col, message), vectors.square().sum(2)], 1)
        mean = global_add_pool(h, batch.batch) / batch.ptr.diff()[:, None]
        energy = global_add_pool(self.head(h), batch.batch) + self.correction(mean)
        return {"y": energy, "force": -torch.autograd.grad(energy.sum(), batch.pos, create_graph=self.training)[0]}


class Forces(Module):
    input_grads = ("pos",)

    def __init__(self, net):
        force = Target("force", "node", nn.MSELoss(), {"mae": torchmetrics.MeanAbsoluteError()})
        super().__init__(net, {"energy": Target("y", "graph", nn.MSELoss()), "force": force})


def force_loss(output, batch):
    return graph_loss(output, batch) + F.mse_loss(output["force"], batch.force)


def stock_twin(net):
    def need_gradient(_, args):
        args[0].pos.requires_grad_()

    twin = copy.deepcopy(net)
    twin.register_forward_pre_hook(need_gradient)
    return twin


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_energies_and_forces_of_an_unguarded_model_equal_stock_in_every_stage(runtime):
    data, module, steps = molecules(14), Forces(Potential()), Steps()
    stock, datamodule = stock_twin(module.net), PaddedDataModule(data, data, data, data, batch_size=4)
    runner = trainer(runtime, callbacks=[steps])
    runner.fit(module, datamodule)
    assert_stock_agrees(steps.steps, stock, data, force_loss)

    batch = Batch.from_data_list(data)
    expected = stock.eval()(batch)
    logged = {**runner.callback_metrics, **runner.test(module, datamodule, verbose=False)[0]}
    for stage in ("val", "test"):
        close(float(logged[f"{stage}_loss"]), force_loss(expected, batch).item())
        close(float(logged[f"{stage}_force_mae"]), F.l1_loss(expected["force"], batch.force).item())
    close(collect(runner.predict(module, datamodule)).output, expected)


def assert_forces_train_as_stock(net, data, loader):
    module, steps = Forces(net), Steps()
    stock = stock_twin(module.net)
    trainer("static", callbacks=[steps], max_epochs=1).fit(module, loader)
    assert sorted(number for numbers, *_ in steps.steps for number in numbers) == list(range(len(data)))
    assert_stock_agrees(steps.steps, stock, data, force_loss)


def test_padding_edges_may_be_loops_of_no_length():
    data = [*molecules(4), molecule(11, 4)]
    assert_forces_train_as_stock(Potential(), data, create_dataloader(data, budget=Budget(12, 120, 4)))


def test_padding_graphs_may_be_empty():
    data = molecules(14)
    assert_forces_train_as_stock(Potential(), data, create_dataloader(data, budget=Budget(23, 70, 31)))


def test_a_stream_may_later_leave_a_single_padding_node():
    data = molecules(20)
    loader = create_dataloader(Stream(data), budget=Budget(16, 220, 4))
    data.append(molecule(15, 20))
    assert_forces_train_as_stock(Potential(), data, loader)


def test_a_model_may_divide_by_the_degree_although_a_padding_node_is_isolated():
    class Dividing(Potential):
        def forward(self, batch):
            output = super().forward(batch)
            degree = torch.zeros_like(batch.x[:, :1]).index_add(
                0, batch.edge_index[1], lengths_and_units(batch)[0] ** 0
            )
            return {**output, "force": output["force"] / degree}

    data = [molecule(2 + number % 4, number) for number in range(9)]
    assert_forces_train_as_stock(Dividing(), data, create_dataloader(data, batch_size=3))


def test_coordinates_under_another_name_may_coincide_in_the_padding():
    class FromFeatures(nn.Module):
        def __init__(self):
            super().__init__()
            self.warp = nn.Linear(4, 3)

        def forward(self, batch):
            pos, (row, col) = self.warp(batch.x), batch.edge_index
            return {"y": global_add_pool((pos[row] - pos[col]).square().sum(1, keepdim=True).sqrt(), batch.batch[row])}

    data = [molecule(2 + number % 4, number) for number in range(8)]
    for part in data:
        part.x[0] = 0
    assert_trains_as_stock("static", FromFeatures(), data, batch_size=4)


def assert_trains_as_stock(runtime, net, data, **options):
    module, steps = Module(net), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps]).fit(module, PaddedDataModule(data, **options))
    assert all(gradient.isfinite().all() for _, _, gradients, _ in steps.steps for gradient in gradients.values())
    assert_stock_agrees(steps.steps, stock, data)


def scorer(width):
    return nn.Sequential(nn.Linear(width, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))


class Normals(nn.Module):
    def __init__(self):
        super().__init__()
        self.warp, self.head = nn.Linear(3, 3), scorer(4)

    def forward(self, batch):
        a, b, c = self.warp(batch.pos)[batch.face]
        cross = torch.linalg.cross(b - a, c - a)
        area = cross.square().sum(1, keepdim=True).sqrt()
        owner = batch.batch[batch.face[0]]
        weighted = self.head(torch.cat([cross / area, area.log()], 1)) * area
        return {"y": global_add_pool(weighted, owner) / global_add_pool(area, owner)}


@pytest.mark.parametrize("budget", [slow(None), Budget(31, 1, 6, {"face": 29})])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_face_normals_and_areas(runtime, budget):
    def mesh(size, number):
        faces = torch.stack([torch.randperm(size)[:3] for _ in range(size + number % 3 - 1)], 1)
        return Data(pos=normal(size, 3), face=faces, y=normal(1, 1), number=number)

    assert_trains_as_stock(runtime, Normals(), [mesh(3 + i % 5, i) for i in range(11)], batch_size=4, budget=budget)


class Bending(nn.Module):
    def __init__(self):
        super().__init__()
        self.warp, self.head = nn.Linear(3, 3), scorer(2)

    def forward(self, batch):
        kj, ji = batch.triplet_index if "triplet_index" in batch else (batch.idx_kj, batch.idx_ji)
        pos, (row, col) = self.warp(batch.pos), batch.edge_index
        u, v = pos[row[kj]] - pos[col[kj]], pos[col[ji]] - pos[row[ji]]
        at_j = torch.acos((u * v).sum(1) / u.norm(dim=1) / v.norm(dim=1))
        u = pos[col[ji]] - pos[row[kj]]
        at_i = torch.atan2(torch.linalg.cross(u, v).square().sum(1).sqrt(), (u * v).sum(1))
        per_edge = pos.new_zeros(len(row), 1).index_add(0, ji, self.head(torch.stack([at_j, at_i], 1)))
        return {"y": global_mean_pool(torch.zeros_like(pos[:, :1]).index_add(0, col, per_edge), batch.batch)}


@pytest.mark.parametrize("joined", [slow(True), False])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_angles_from_triplets(runtime, joined):
    data = molecules(11)
    for part in data:
        row, col = part.edge_index
        pairs = ((col[:, None] == row) & (row[:, None] != col)).nonzero().t()
        part.update({"triplet_index": pairs} if joined else {"idx_kj": pairs[0], "idx_ji": pairs[1]})
    assert_trains_as_stock(runtime, Bending(), data, batch_size=4)


class Complex(Data):
    """A ligand, which is the graph's own nodes, in a pocket."""

    def __inc__(self, key, value, *args, **kwargs):
        if key == "contact_index":
            return torch.tensor([[self.num_nodes], [len(self.pocket)]])
        return super().__inc__(key, value, *args, **kwargs)


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return torch.tensor([[len(self.x_s)], [len(self.pocket)]]) if key == "edge_index" else 0


class Binding(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.pair, self.head = SAGEConv((4, 2), 3), nn.BatchNorm1d(3), scorer(1), scorer(3)

    def forward(self, batch):
        keys = ("x", "pos", "contact_index") if "x" in batch else ("x_s", "pos_s", "edge_index")
        x, pos, contacts = (batch[key] for key in keys)
        length = (pos[contacts[0]] - batch.pocket_pos[contacts[1]]).square().sum(1, keepdim=True).sqrt()
        h = self.norm(self.conv((x, batch.pocket), contacts))
        h = h.index_add(0, contacts[1], self.pair(1 / length).expand(-1, 3)).tanh()
        return {"y": self.head(global_add_pool(h, batch.pocket_batch) / batch.pocket_ptr.diff()[:, None])}


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize("kind", [Complex, Bipartite])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_second_node_set(runtime, kind, monkeypatch):
    def pair(left, right, number):
        contacts = torch.stack([torch.randint(size, (number + 1,)) for size in (left, right)])
        keys = ("x", "pos", "contact_index") if kind is Complex else ("x_s", "pos_s", "edge_index")
        own = dict(zip(keys, (normal(left, 4), normal(left, 3), contacts)))
        return kind(**own, pocket=normal(right, 2), pocket_pos=normal(right, 3), y=normal(1, 1), number=number)

    collate = Batch.from_data_list
    monkeypatch.setattr(Batch, "from_data_list", lambda data: collate(data, follow_batch=["pocket"]))
    data = [pair(1 + i % 4, 6 - i % 5, i) for i in range(12)]
    assert_trains_as_stock(runtime, Binding(), data, batch_size=4, follow_batch=["pocket"])


@pytest.mark.slow
def test_an_installed_extra_keeps_its_own_neighbours_in_a_trace():
    script = Path(__file__).parents[1] / "search_double.py"
    subprocess.run([sys.executable, "-W", "error:The step was traced", script], check=True)
