"""Recommend items from each user's earlier purchases, with a BPR loss and a split by time.

    python examples/recommender.py

The data is generated: a user buys mostly from one genre, and some items are far more popular than others. The model
sees neither, but only who bought what and when. The baseline recommends the best sellers to everyone.
"""

import argparse
from typing import Dict, Optional, Sequence

import lightning as L
import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv
from torch_geometric.transforms import ToUndirected

import padlight

BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")
GENRES, ITEMS, DAYS, FIRST_TEST_DAY, K = 10, 300, 100, 80, 10


def purchases(users: int, each: int = 15) -> HeteroData:
    popularity = 1 / torch.arange(10.0, 10 + ITEMS).sqrt()
    is_liked = torch.randint(GENRES, (users, 1)) == torch.arange(ITEMS) % GENRES
    items = torch.multinomial(popularity * (1 + 50 * is_liked), each)
    data = HeteroData()
    data["user"].num_nodes, data["item"].num_nodes = users, ITEMS
    data[BUYS].edge_index = torch.stack([torch.arange(users).repeat_interleave(each), items.flatten()])
    data[BUYS].time = torch.randint(DAYS, (users * each,))
    return ToUndirected(merge=False)(data)


class Recommender(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, width)
        self.history = SAGEConv(width, width, root_weight=False)
        nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, batch: HeteroData) -> Tensor:
        """A vector for each user, from the items that they had bought by their seed's time."""
        size = batch["item"].num_nodes, batch["user"].num_nodes
        return self.history((self.items(batch["item"].n_id), None), batch[BOUGHT].edge_index, size)

    def training_step(self, batch: HeteroData) -> Tensor:
        users, items = self(batch)[batch["user"].src_index], batch["item"]
        bought, other = (self.items(items.n_id[rows]) for rows in (items.dst_pos_index, items.dst_neg_index))
        return -nn.functional.logsigmoid((users * (bought - other)).sum(1)).mean()

    def predict_step(self, batch: HeteroData) -> Tensor:
        return self(batch)[: batch["user"].batch_size] @ self.items.weight.t()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def recall(scores: Tensor, past: Tensor, future: Tensor) -> float:
    """The share of a user's ``future`` items that are among their best K new ones, as a mean over the users."""
    wanted = torch.zeros_like(scores).index_put(tuple(future), torch.ones(()))
    best = scores.index_put(tuple(past), torch.tensor(-torch.inf)).topk(K).indices
    return float((wanted.gather(1, best).sum(1) / wanted.sum(1)).nanmean())


def main(argv: Optional[Sequence[str]] = None) -> Dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--strategy", choices=["auto", "static"], default="auto")
    options = parser.parse_args(argv)

    L.seed_everything(0)
    data = purchases(options.users)
    pairs, time = data[BUYS].edge_index, data[BUYS].time
    past, future = pairs[:, time < FIRST_TEST_DAY], pairs[:, time >= FIRST_TEST_DAY]
    sampling = {"time_attr": "time", "temporal_strategy": "last", "num_neighbors": {BOUGHT: [10], BUYS: [0]}}
    # A purchase is learned from those of the days before it, and the test's are foretold from the last training day.
    links = padlight.PaddedLinkDataModule(
        data,
        (BUYS, past),
        input_train_time=time[time < FIRST_TEST_DAY] - 1,
        neg_sampling="triplet",
        batch_size=256,
        **sampling,
    )
    last_day = torch.full((options.users,), FIRST_TEST_DAY - 1)
    users = padlight.PaddedNodeDataModule(data, input_pred_nodes="user", input_pred_time=last_day, **sampling)

    model = Recommender()
    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", strategy=options.strategy, max_epochs=options.epochs, **quiet)
    trainer.fit(model, links)
    scores = {
        "model": padlight.collect(trainer.predict(model, users)).output,
        "popularity": past[1].bincount(minlength=ITEMS).float().expand(options.users, -1),
    }
    found = {name: recall(each, past, future) for name, each in scores.items()}
    print(", ".join(f"{name}: recall@{K} {value:.3f}" for name, value in found.items()))
    return found


if __name__ == "__main__":
    main()
