"""Skipping and trimming. The oracle for a trimmed graph is PyG's own ``subgraph``."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from padlight import Budget, PaddedDataModule, collect, create_dataloader, unpad
from padlight.batching.padding.metadata import padding_of

import hetero_support
from support import Lazy, Module, Steps, Stream, assert_stock_agrees, close, graph, graphs, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Training (skipped|trimmed)")
BUDGET, LARGE = Budget(40, 90, 5), [3, 17, 18]
LEVELS = {"y": "graph", "node_class": "node", "edge_value": "edge"}


class Drawn(Lazy):
    """Its first graph has new sizes at every read, so all are packed on arrival."""

    def __getitem__(self, index):
        return self.data[index] if index else graph(3, int(torch.randint(50, ())))


def with_outliers(count=40):
    data = graphs(count)
    data[3], data[17], data[18] = graph(900, 2000, 3), graph(20, 3000, 17), graph(800, 10, 18)
    return data


def served(loader):
    return sorted((part for batch in loader for part in unpad(batch)), key=lambda part: part.number)


def assert_same(found, expected):
    assert found.num_nodes == expected.num_nodes and found.validate()
    for ours, theirs in zip(found.stores, expected.stores):
        close(*({key: value for key, value in s.items() if torch.is_tensor(value)} for s in (ours, theirs)), 0)


def first_nodes(whole, count):
    return whole.subgraph(torch.arange(count))


def trimmed(whole, budget, **options):
    ((part,),) = map(unpad, create_dataloader([whole], budget=budget, shuffle=True, oversized="trim", **options))
    return part


@pytest.mark.parametrize("budget", [BUDGET, None])
@pytest.mark.parametrize("wrap", [list, Lazy, Drawn, Stream])
@pytest.mark.parametrize("mode, done", [("skip", "skipped"), ("trim", "trimmed")])
def test_only_oversized_graphs_change_and_each_is_counted_once(mode, done, wrap, budget):
    data = with_outliers()
    module = PaddedDataModule(wrap(data), budget=budget, batch_size=4, oversized=mode)
    with pytest.warns(UserWarning, match=f"Training {done} 3 of 40 graphs of train_dataset .*graph [0-9]+, [0-9]+, "):
        loader = module.train_dataloader()
        list(loader)
    parts = served(loader)
    assert module.num_oversized == loader.num_oversized == 3 and module.budget.num_nodes < 200
    assert [part.number for part in parts] == [i for i in range(40) if mode == "trim" or i not in LARGE]
    for part in parts[1:]:
        whole = data[part.number]
        assert_same(part, first_nodes(whole, part.num_nodes) if part.number in LARGE else whole)
    for batch in loader:
        padding = padding_of(batch)
        assert padding.rows_per_graph("node").max() <= padding.bounds.widths["node"] < batch.num_nodes
        assert budget or batch.ptr.diff()[~batch.graph_mask].min() >= 2
    assert all(map(torch.equal, (g.edge_index for g in data), (g.edge_index for g in with_outliers())))


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
@pytest.mark.parametrize("mode", ["skip", "trim"])
def test_a_pass_can_be_taken_up_at_any_step(mode, wrap):
    loader = create_dataloader(wrap(with_outliers()), budget=BUDGET, shuffle=True, seed=0, oversized=mode)
    whole, rest = ([batch.x for batch in loader.batches(1, first, 1, 7)] for first in (0, 5))
    close(rest, whole[5:], 0)


def test_a_worker_trims_as_the_main_process_does():
    options = {"budget": BUDGET, "shuffle": True, "seed": 0, "oversized": "trim"}
    loaders = (
        create_dataloader(Lazy(with_outliers()), num_workers=1, **options),
        create_dataloader(with_outliers(), **options),
    )
    close(*([[(g.x, g.edge_index) for g in unpad(batch)] for batch in loader] for loader in loaders), 0)


def test_a_stream_goes_on_after_a_long_run_of_oversized_graphs():
    data = [*(graph(50, 9, i) for i in range(40)), graph(3, 4, 40), *(graph(50, 9, i) for i in range(41, 80))]
    loader = create_dataloader(Stream(data), budget=BUDGET, shuffle=True, oversized="skip")
    assert [part.number for part in served(loader)] == [40] and loader.num_oversized == 79


@given(st.integers(2, 40), st.integers(0, 120), st.integers(3, 20), st.integers(12, 40))
def test_trimming_keeps_as_many_nodes_as_fit(nodes, edges, node_slots, edge_slots):
    whole = graph(nodes, edges + (edges == nodes))
    if first_nodes(whole, 1).num_edges >= edge_slots:
        return
    part = trimmed(whole, Budget(node_slots, edge_slots, 2), levels=LEVELS)
    assert_same(part, first_nodes(whole, part.num_nodes))
    assert part.num_nodes in (nodes, node_slots - 2) or first_nodes(whole, part.num_nodes + 1).num_edges >= edge_slots


class Angles(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_edges if key in ("triplet_index", "reverse") else super().__inc__(key, value, *args, **kwargs)


def mesh(nodes):
    pairs = torch.randint(nodes, (2, 2 * nodes))
    return Angles(
        x=torch.arange(nodes)[:, None],
        edge_index=torch.cat([pairs, pairs.flip(0)], 1),
        edge_attr=torch.arange(4 * nodes),
        reverse=torch.arange(4 * nodes).roll(2 * nodes),
        triplet_index=torch.randint(4 * nodes, (2, 9 * nodes)),
        angle=torch.arange(9 * nodes),
        face=torch.randint(nodes, (3, 3 * nodes)),
        train_idx=torch.randperm(nodes)[: nodes // 2],
        root_index=torch.tensor([2]),
        number=nodes + 100,
    )


def test_faces_triplets_and_index_masks_follow_their_nodes_and_edges():
    data, budget = [mesh(30), mesh(4), mesh(5)], Budget(26, 200, 4, {"triplet_index": 300, "face": 100})
    small, _, part = served(create_dataloader(data, budget=budget, shuffle=True, oversized="trim"))
    assert_same(small, data[1])
    whole, count = data[0], part.num_nodes
    edges = (whole.edge_index < count).all(0)
    assert 15 < count < 25 and torch.equal(part.edge_index, whole.edge_index[:, edges])
    assert torch.equal(part.edge_index[:, part.reverse], part.edge_index.flip(0))
    assert torch.equal(part.angle, whole.angle[edges[whole.triplet_index].all(0)])
    assert torch.equal(part.edge_attr[part.triplet_index], whole.triplet_index[:, part.angle])
    assert torch.equal(part.face, whole.face[:, (whole.face < count).all(0)])
    assert torch.equal(part.train_idx, whole.train_idx[whole.train_idx < count]) and part.root_index == 2


def test_the_graphs_after_a_trimmed_one_keep_their_own_edges():
    data = [graph(20, 300, 0), *(graph(2, 3, i) for i in range(1, 9))]
    data[0].edge_index[:, 20:] = 15  # So that cutting this node off leaves room for other graphs.
    for part in data:
        part.num_nodes = len(part.x)
    batches = list(create_dataloader(Stream(data), budget=Budget(40, 90, 9), shuffle=True, oversized="trim"))
    data[0] = first_nodes(data[0], unpad(batches[0])[0].num_nodes)
    assert batches[0].graph_mask.sum() > 1
    for batch in batches:
        expected = torch.cat([data[i].x[data[i].edge_index] for i in batch.number[batch.graph_mask]], 1)
        assert torch.equal(batch.x[batch.edge_index[:, batch.edge_mask]], expected)


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
def test_a_heterogeneous_graph_is_trimmed_in_the_type_that_overflows(wrap):
    data = hetero_support.graphs(5, complete=True)
    budget = hetero_support.budget_for(data, spare=3)
    data[2] = hetero_support.graph((40, 3, 2), 2, complete=True)
    parts = served(create_dataloader(wrap(data), budget=budget, shuffle=True, oversized="trim"))
    data[2] = data[2].subgraph({"paper": torch.arange(budget.num_nodes["paper"] - 2)})
    for part, expected in zip(parts, data):
        for kind in (*expected.node_types, *expected.edge_types):
            close(part[kind].to_dict(), expected[kind].to_dict(), 0)


@pytest.mark.parametrize("wrap", [list, Lazy])
@pytest.mark.parametrize(
    "key, value, reason",
    [
        ("root_index", lambda n: torch.tensor([n - 1]), "points to node rows that would be cut off"),
        ("parent_index", lambda n: torch.full((n,), n - 1), "points to node rows that would be cut off"),
        ("natoms", lambda n: n, "seems to count or list its node rows"),
        ("symbols", lambda n: ["C"] * n, "seems to count or list its node rows"),
    ],
)
def test_a_graph_that_trimming_would_break_is_refused_by_name(key, value, reason, wrap):
    data = with_outliers(20)
    for part in data:
        part[key] = value(part.num_nodes)
    with pytest.raises(ValueError, match=f"Graph 3 of the dataset cannot be trimmed: '{key}' {reason}.*'skip'"):
        create_dataloader(wrap(data), budget=BUDGET, shuffle=True, oversized="trim")


def test_when_nothing_is_left():
    with pytest.raises(ValueError, match="Graph 0 of the dataset cannot be trimmed: its edge rows do not fit"):
        trimmed(graph(1, 200), BUDGET, levels={**LEVELS, "y": "graph"})
    with pytest.raises(ValueError, match="Every graph of the dataset exceeds"):
        create_dataloader([graph(50, 3)], budget=BUDGET, shuffle=True, oversized="skip")


def test_sizes_that_are_left_open_do_not_follow_the_oversized_graphs():
    loader = create_dataloader(with_outliers(), num_nodes=64, shuffle=True, oversized="skip")
    assert loader.num_oversized == 3 and loader.budget.num_edges < 1000


@pytest.mark.parametrize("mode", ["skip", "trim"])
def test_evaluation_and_prediction_never_skip_or_trim(mode):
    for name in ("val_dataset", "test_dataset", "pred_dataset"):
        with pytest.raises(ValueError, match=f"Graph 3 of {name} has 900 nodes.*never skip or trim"):
            PaddedDataModule(graphs(9), **{name: with_outliers()}, budget=BUDGET, oversized=mode).setup()
    later = graphs(9)
    loader = PaddedDataModule(graphs(9), Stream(later), budget=BUDGET, oversized=mode).val_dataloader()
    later.append(graph(900, 3))
    with pytest.raises(ValueError, match=r"Graph 9 of val_dataset has 900 nodes.*never skip or trim"):
        list(loader)
    for options in ({}, {"shuffle": True, "fixed_size": False}):
        with pytest.raises(ValueError, match="is for a padded training loader"):
            create_dataloader(graphs(9), oversized=mode, **options)
    with pytest.raises(ValueError, match="Pass 'error', 'skip' or 'trim'"):
        PaddedDataModule(graphs(9), oversized=mode.upper())


@pytest.mark.filterwarnings("ignore:Graph .* Every batch must be able to hold it")
def test_a_split_dataset_trains_on_trimmed_graphs_as_stock_does_and_is_predicted_whole():
    data, steps, module = with_outliers(), Steps(), Module()
    net = copy.deepcopy(module.net)
    split = PaddedDataModule(dataset=data, split=(1,), batch_size=8, oversized="trim")
    cut = [first_nodes(whole, part.num_nodes) for whole, part in zip(data, served(split.train_dataloader()))]
    # BatchNorm over graphs cannot take a step of one.
    module.net.graph_head[0] = net.graph_head[0] = torch.nn.Identity()
    trainer(max_epochs=1, callbacks=[steps]).fit(module, split)
    assert_stock_agrees(steps.steps, net, cut)
    close(
        collect(trainer().predict(module, split)).output["y"],
        torch.cat([net.eval()(batch)["y"] for batch in create_dataloader(data, fixed_size=False)]),
    )
    given = PaddedDataModule(dataset=data, split=(1,), budget=BUDGET, oversized="trim")
    with pytest.raises(ValueError, match="Graph 3 of dataset has 900 nodes"):
        given.predict_dataloader()
