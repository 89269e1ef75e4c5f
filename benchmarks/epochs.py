"""Samples per second over whole epochs, loading included: padlight beside stock PyG + Lightning.

    python benchmarks/epochs.py --models gine --batch-sizes 32 128
    python benchmarks/epochs.py --models three-hops meshes --without trimming products
    python benchmarks/epochs.py --accelerator gpu --workers 8

The molecules are the NCI sample that ships with RDKit, which is needed only if the file of --graphs is not there yet.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from contestants import BARE, BASELINE, EAGER, ITERATED, JAX, PLAIN, STATIC, UNCOMPILED, WITHOUT, compete, names
from kinds import KINDS
from switches import SWITCHES
from workloads import MODELS, save_molecules

COLUMNS = (
    "Setting | Samples/s | Range | Ratio | Validation ratio | Prediction ratio | First step, s | Pays off after, steps "
    "| Peak memory ratio | Training score | Validation score"
)


def race(model, batch_size, args):
    """The settings take turns epoch by epoch, so that a slow spell of the machine meets them all.

    Returns the results by name, and the names of those that failed or overran their turn.
    """
    context, waiting, processes, results, failed = multiprocessing.get_context("spawn"), {}, {}, {}, []

    def finish_turn(name):
        try:
            found = waiting[name].recv() if waiting[name].poll(args.turn_limit) else False
        except (EOFError, ConnectionError):
            found = False
        if found is False:
            print(f"{name!r} has failed, or has taken over {args.turn_limit} s for one turn.", flush=True)
            failed.append(name)
            processes[name].kill()
        elif found is not None:
            results[name] = found
        if found is not None:
            del waiting[name]
            processes[name].join(args.turn_limit)  # Its exit would take time from the next one's turn.

    with tempfile.TemporaryDirectory() as caches, ExitStack() as at_the_end:
        chosen = [name for name in names(model, args.workers, args.jax) if name in (args.settings or [name])]
        earlier = [name + BASELINE for name in (EAGER, STATIC) if name in chosen and args.baseline]
        for name in chosen + earlier + [WITHOUT + part for part in args.without]:
            # Stock and padlight each start with an empty cache, which their later settings find filled.
            cache, (waiting[name], theirs) = (
                f"{caches}/{name.startswith('stock')}{name.partition(WITHOUT)[2]}",
                context.Pipe(),
            )
            processes[name] = context.Process(target=compete, args=(name, model, batch_size, args, cache, theirs))
            # A new process takes over this one's search path.
            with mock.patch("sys.path", [str(args.baseline / "src"), *sys.path] if name in earlier else sys.path):
                processes[name].start()
            at_the_end.callback(processes[name].kill)  # Python would wait for it at its own exit.
            theirs.close()
            if not args.brief:
                finish_turn(name)
        for name in list(waiting) if args.brief else ():  # They have compiled side by side, in an epoch of warm-up.
            finish_turn(name)
        while waiting:
            for name, pipe in list(waiting.items()):
                with suppress(ConnectionError):
                    pipe.send(None)
                finish_turn(name)
    return results, failed


def peers(results):
    return [found for name, found in results.items() if name.startswith("stock")] or [results[EAGER]]


def table(results, batch_size):
    """Each ratio is to the stock setting that is fastest at that stage, and for memory to plain eager code."""
    best = max(peers(results), key=lambda found: median(found["train"]))
    val = max(median(found["val"]) for found in peers(results))
    predict = max(found.get("predict", 0) for found in peers(results))
    quickest = min(peers(results), key=lambda found: found["first step"])
    lines = [COLUMNS, " | ".join(["---"] * 11)]
    for name, found in results.items():
        rate = median(found["train"])
        cells = [name, f"{rate:,.0f}", f"{min(found['train']):,.0f} to {max(found['train']):,.0f}"]
        cells.append(f"{rate / median(best['train']):.2f}")
        if "score" in found:
            # Against the setting that starts first, which is what one would run without compiling.
            saved = batch_size / median(quickest["train"]) - batch_size / rate
            steps = f"{max(found['first step'] - quickest['first step'], 0) / saved:,.0f}" if saved > 0 else ""
            cells += [f"{median(found['val']) / val:.2f}", f"{found['predict'] / predict:.2f}" if predict else ""]
            cells += [
                f"{found['first step']:.1f}",
                steps,
                f"{found['memory'] / results.get(PLAIN, best)['memory']:.2f}",
            ]
            cells += [f"{found['train score']:.3f}", f"{found['score']:.3f}"]
        lines.append(" | ".join(cells + [""] * (11 - len(cells))))
    return "\n".join(f"| {line} |" for line in lines)


def brief_table(rows):
    """A table of training speeds, from the model, the batch size and the results of each race."""
    settings = {
        EAGER: "Eager padlight",
        UNCOMPILED: "Static, `compile=False`",
        STATIC: "Static",
        ITERATED: "Static, 16 iterations",
        BARE: "Bare replay loop",
        JAX: "Jitted JAX",
        **{WITHOUT + part: f"Without {part}" for part in SWITCHES},
    }
    shown = [name for name in settings if any(name in results for *_, results in rows)]
    lines = [["Model", "Batch size", "Best stock (range)", *map(settings.get, shown)], ["---"] * (3 + len(shown))]
    for model, batch_size, results in rows:
        best = max((found["train"] for found in peers(results)), key=median)
        ratios = [f"{median(results[name]['train']) / median(best):.2f}" if name in results else "" for name in shown]
        stock = f"{median(best):,.0f} ({min(best):,.0f} to {max(best):,.0f})"
        lines.append([model.upper(), f"{batch_size:,}", stock, *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "sage", *KINDS], default=[*MODELS, "sage", *KINDS])
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="by default 32, 128 and 1,024, or a kind's own two")
    parser.add_argument("--workers", type=int, default=1, help="for the stock settings that use workers")
    parser.add_argument("--warm-up", type=int, default=2, help="epochs that are not timed")
    parser.add_argument("--epochs", type=int, default=7, help="timed epochs")
    parser.add_argument("--settings", nargs="+", help="only these, by their names in the table; one must be stock")
    parser.add_argument("--baseline", type=Path, help="another checkout of padlight, which runs too")
    parser.add_argument("--without", nargs="+", choices=SWITCHES, default=[], help="also run with each of these off")
    parser.add_argument("--jax", action="store_true", help="race the GINE in jitted JAX too, which you must install")
    parser.add_argument("--brief", action="store_true", help="start the settings together, and compare training only")
    parser.add_argument("--turn-limit", type=int, default=1800, help="seconds after which a setting's turn is ended")
    parser.add_argument("--limit", type=int, help="use only this many molecules")
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    parser.add_argument("--results", type=Path, default=Path("runs/epochs.jsonl"), help="gets a line for each table")
    args = parser.parse_args()

    args.results.parent.mkdir(parents=True, exist_ok=True)
    save_molecules(args.graphs)
    device = torch.cuda.get_device_name() if args.accelerator == "gpu" else f"{torch.get_num_threads()} CPU threads"
    rows, has_failed = [], False
    sizes = {
        model: args.batch_sizes or (KINDS[model].sizes if model in KINDS else (32, 128, 1024)) for model in args.models
    }
    for model, batch_size in ((each, size) for each in args.models for size in sizes[each]):
        results, failed = race(model, batch_size, args)
        has_failed |= bool(failed)
        if not any(name.startswith("stock") or name == EAGER for name in results):
            print(f"{model} at batch size {batch_size} has no peer to be compared with.", flush=True)
            continue
        rows.append((model, batch_size, results))
        print(f"\n{model}, batch size {batch_size}, {device}, torch {torch.__version__}\n")
        print(brief_table(rows) if args.brief else table(results, batch_size), flush=True)
        with args.results.open("a") as file:
            print(
                json.dumps({"model": model, "batch_size": batch_size, "device": device, "results": results}), file=file
            )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
