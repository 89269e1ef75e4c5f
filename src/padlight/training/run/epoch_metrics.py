"""Epoch values of the targets, and the names that they are logged by."""

import itertools
from typing import Any, Dict, Iterator, List, Mapping, Optional, Set, Tuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from padlight.batching.loading.planned_loader import Ranks
from padlight.batching.schema.trees import map_leaves
from padlight.masking.losses import mean_of
from padlight.masking.metrics import MAX_WAITING_ENTRIES, STEPS_IN_A_BUNDLE, EpochMetrics, Labelled, Undefined
from padlight.masking.target import Score, Target
from padlight.training.lightning_private import loggable
from padlight.training.run.distributed import gather_on_host, ranks_of

_MAX_LOGGED_ENTRIES = 256
_TRAIN = "train", 0
_EXTRA = "beyond the targets"  # What a `training_loss` of the user's adds.
_STEPS_BETWEEN_VOTES = 32  # On whether several processes share their scores now.
_ENTRIES_IN_A_STEP = 1024  # At least, for the memory that its Python objects take.


class EpochScores:
    """Collects the targets' scores of each stage and loader, and logs them at the end of an epoch.

    Attributes:
        unfinished: The state of a training epoch that was cut short, which a resumed fit goes on with.
    """

    def __init__(self, module: Any, trainer: Trainer) -> None:
        self.module = module
        self.trainer = trainer
        self.loaders: Dict[Tuple[str, int], LoaderScores] = {}
        self.unfinished: Optional[Dict[str, Any]] = None
        self._for_the_bar: Optional[Tuple[Tensor, Any]] = None  # A loss on its way to the host, and when it is there.
        self._waiting: Optional[List[Mapping[str, Score]]] = None  # In a training batch, until that is over.
        self._unmatched: List[Mapping[str, Score]] = []  # Those that no call of `add_loss` has followed yet.
        self._explained: Set[str] = set()  # The metrics that have had no value.

    def clear(self) -> None:
        self.loaders.clear()
        self._waiting = self._for_the_bar = None

    def start_training_batch(self) -> None:
        """Hold back the scores of a training batch until it is over, since one that fails is repeated on resuming."""
        self._waiting = []
        self._unmatched = []

    def add(self, stage: str, loader: int, scores: Mapping[str, Score]) -> None:
        if self._waiting is None or stage != "train":
            self._of(stage, loader).add(scores)
        else:
            self._waiting.append(scores)
            self._unmatched.append(scores)

    def add_loss(self, loss: Tensor, samples: int) -> None:
        """Count what a user's ``training_loss`` has added to the targets' loss, as a mean over graphs or seeds."""
        targets, scored = self.module._targets(), self._unmatched
        terms = [targets[name].weight * mean_of(s.total, s.divisor) for each in scored for name, s in each.items()]
        extra = (loss - sum(terms) / max(len(scored), 1)).detach().sum()
        self.add("train", 0, {_EXTRA: Score(extra * samples, torch.tensor(samples), None)})  # type: ignore[arg-type]
        self._unmatched = []

    def end_training_batch(self, outputs: Optional[Mapping[str, Tensor]]) -> None:
        for scores in self._waiting or ():
            self._of(*_TRAIN).add(scores)
        self._waiting = None
        # One `log` costs as much as the rest of Lightning's step, so it is made only when the logger will write.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if _TRAIN in self.loaders and every and self.trainer.global_step % every == 0 and outputs and "loss" in outputs:
            loss = outputs["loss"] * self.trainer.accumulate_grad_batches  # Lightning has divided it.
            # With prog_bar=True, Lightning would read it from the device again after every later step.
            self.module.log("train_loss_step", loss, on_step=True, on_epoch=False)
            if self.trainer.progress_bar_callback is not None:
                copy = loss.to("cpu", non_blocking=loss.is_cuda)
                arrival = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
                self._for_the_bar = copy, arrival
        if self._for_the_bar is not None and (self._for_the_bar[1] is None or self._for_the_bar[1].query()):
            self.trainer.progress_bar_metrics["train_loss_step"] = float(self._for_the_bar[0].double().numpy())
            self._for_the_bar = None

    def end_epoch(self, stage: str, loaders: object = None) -> None:
        """Log the values of ``stage``, which ran on these ``loaders``, and start anew."""
        device = self.trainer.strategy.root_device if self.trainer.world_size > 1 else "cpu"  # NCCL takes no other.
        several = isinstance(loaders, (list, tuple, dict)) and len(loaders) > 1
        for key in [key for key in self.loaders if key[0] == stage]:
            suffix = f"/dataloader_idx_{key[1]}" if several or key[1] else ""
            for name, value in self.loaders.pop(key).results(stage).items():
                if isinstance(value, Undefined):
                    self._leave_out(name + suffix, value)
                    continue
                self.module.metric_results[name + suffix] = value
                for label, scalar in _scalars(name, value):
                    # All processes have the same value, but Lightning warns unless it has reduced one itself.
                    options = {"sync_dist": self.trainer.world_size > 1, "add_dataloader_idx": False}
                    self.module.log(loggable(label + suffix), scalar.to(device), prog_bar=label == name, **options)

    def training_state(self) -> Optional[Dict[str, Any]]:
        """The scores of the training epoch so far. All processes must call this."""
        return self.loaders[_TRAIN].state() if _TRAIN in self.loaders else None

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        self._of(*_TRAIN).load(state, self.module.device)

    def _leave_out(self, name: str, reason: str) -> None:
        self.module.metric_results.pop(name, None)
        if name not in self._explained and not self.trainer.sanity_checking:
            self._explained.add(name)
            rank_zero_info(f"{name} has no value, since {reason}.")

    def _of(self, stage: str, loader: int) -> "LoaderScores":
        if (stage, loader) not in self.loaders:
            is_first = self.trainer.current_epoch == 0
            self.loaders[stage, loader] = LoaderScores(self.module._targets(), ranks_of(self.trainer), is_first)
        return self.loaders[stage, loader]


class LoaderScores:
    """One epoch of one loader. Each loss is a total over a count, so the way graphs were batched does not show.

    Scores stay on their device for as long as memory allows. Only in an epoch that ``is_first`` are the metrics fed
    once early on, so that one that does not suit the labels fails soon.
    """

    def __init__(self, targets: Mapping[str, Target], ranks: Ranks, is_first: bool) -> None:
        self.targets = targets
        self.ranks = ranks
        self.is_first = is_first
        self.steps = 0
        self.waiting: List[Mapping[str, Score]] = []  # What the other processes have yet to get.
        self.waiting_entries = 0
        self.sums = {name: torch.zeros(2, dtype=torch.float64, device="cpu") for name in (*targets, _EXTRA)}
        self.terms: Dict[str, List[Tuple[Tensor, Tensor]]] = {name: [] for name in self.sums}
        self.bundles: Dict[str, List[Tuple[Tensor, ...]]] = {name: [] for name in self.sums}  # Stacked terms.
        self.metrics = {name: EpochMetrics(target.metrics, target.activation) for name, target in targets.items()}

    def add(self, scores: Mapping[str, Score]) -> None:
        self.steps += 1
        if self.ranks.size == 1:
            self._count(scores)
        else:
            self.waiting.append(
                {name: Score(s.total.detach(), s.divisor.detach(), s.entries) for name, s in scores.items()}
            )
            entries = sum(score.entries.preds.numel() for score in scores.values() if score.entries)
            self.waiting_entries += max(entries, _ENTRIES_IN_A_STEP)
        if self.is_first and self.steps == STEPS_IN_A_BUNDLE:
            self._share()
            for metrics in self.metrics.values():
                metrics.flush()
        is_vote = self.ranks.size > 1 and self.steps % _STEPS_BETWEEN_VOTES == 0
        if is_vote and max(gather_on_host(self.waiting_entries, self.ranks.size)) >= MAX_WAITING_ENTRIES:
            self._share()

    def state(self) -> Dict[str, Any]:
        """Return the sums and the metrics' states of the epoch so far, over all processes."""
        self._share()
        self._sum_up()
        state = {name: {"sums": self.sums[name], **self.metrics[name].state()} for name in self.targets}
        return {**state, _EXTRA: self.sums[_EXTRA]}

    def load(self, state: Mapping[str, Any], device: torch.device) -> None:
        device = device if self.ranks.size == 1 else torch.device("cpu")
        self.sums[_EXTRA] = state.get(_EXTRA, self.sums[_EXTRA])
        for name in self.targets.keys() & state.keys():
            self.sums[name] = state[name]["sums"]
            self.metrics[name].load(map_leaves(lambda v: v.to(device) if isinstance(v, Tensor) else v, state[name]))

    def results(self, stage: str) -> Dict[str, Any]:
        """Return the epoch's values by name. A target without labels has none, as a loss of 0 would look best."""
        self._share()
        for metrics in self.metrics.values():
            metrics.bundle()  # Before the sums make the host wait.
        self._sum_up()
        results: Dict[str, Any] = {}
        weighted = []
        for name, target in self.targets.items():
            total, divisor = self.sums[name]
            if divisor > 0:
                prefix = f"{stage}_{name}" if len(self.targets) > 1 else stage
                results[f"{prefix}_loss"] = mean_of(total, divisor)
                weighted.append(target.weight * results[f"{prefix}_loss"])
                results.update({f"{prefix}_{key}": value for key, value in self.metrics[name].compute().items()})
        if self.sums[_EXTRA][1] > 0:
            weighted.append(mean_of(*self.sums[_EXTRA]))
        return {**results, f"{stage}_loss": sum(weighted)} if weighted else {}

    def _count(self, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            self.terms[name].append((score.total.detach(), score.divisor.detach()))
            if name != _EXTRA:
                self.metrics[name].add(score.entries)
            if len(self.terms[name]) == STEPS_IN_A_BUNDLE:
                self._bundle(name)

    def _bundle(self, name: str) -> None:
        if self.terms[name]:
            self.bundles[name].append(tuple(map(torch.stack, zip(*self.terms[name]))))
            self.terms[name].clear()

    def _sum_up(self) -> None:
        for name, bundles in self.bundles.items():
            self._bundle(name)
            if bundles:
                sums = [torch.cat(column).cpu().double().sum() for column in zip(*bundles)]
                self.sums[name] = self.sums[name] + torch.stack(sums)
                bundles.clear()

    def _share(self) -> None:
        """Have every process count the waiting scores of all, which suits any metric, and a process without any."""
        if self.ranks.size > 1:
            names = dict.fromkeys(name for scores in self.waiting for name in scores)
            own = {name: _joined([scores[name] for scores in self.waiting if name in scores]) for name in names}
            self.waiting, self.waiting_entries = [], 0
            gathered = self.ranks.gather(own)
            for name in self.sums:
                steps = itertools.zip_longest(*(_apart(*each[name]) for each in gathered if name in each))
                for score in filter(None, itertools.chain(*steps)):
                    self._count({name: score})


def _joined(scores: List[Score]) -> Tuple[Score, List[int]]:
    """As few tensors on the host, since each one takes a wait and a pickle, and the labelled rows of each step."""
    totals, divisors, entries = zip(*scores)
    total, divisor = torch.stack(totals).cpu(), torch.stack(divisors).cpu()
    if entries[0] is None:
        return Score(total, divisor, None), []  # type: ignore[arg-type]
    whole = Labelled(*(torch.cat(column).cpu() for column in zip(*entries)))
    rows = [int(each.sum()) for each in whole.has_label.split([len(each.mask) for each in entries])]
    return Score(total, divisor, whole.compact()), rows


def _apart(joined: Score, rows: List[int]) -> Iterator[Score]:
    entries = map(Labelled, *(each.split(rows) for each in joined.entries)) if rows else itertools.repeat(None)
    return map(Score, joined.total, joined.divisor, entries)  # type: ignore[arg-type]


def _scalars(name: str, value: object) -> Iterator[Tuple[str, Tensor]]:
    """What a logger can take of a metric's value: a dict by key and a small tensor by entry, but no curve."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _scalars(f"{name}_{key}", part)
    elif isinstance(value, Tensor) and value.numel() <= _MAX_LOGGED_ENTRIES:
        value = value.squeeze() if value.is_floating_point() else value.squeeze().float()
        for position in itertools.product(*map(range, value.shape)):
            yield "_".join([name, *map(str, position)]), value[position]
