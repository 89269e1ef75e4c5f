"""`make gpu-check`, as two commands that each end within five minutes on a GPU.

    python gpu_check/run.py cases    Each case of cases.py, in a process of its own.
    python gpu_check/run.py speed    The benchmark, or without a GPU the host's counts.

It needs torch 2.11, Lightning, PyG, torchmetrics and pytest. padlight itself need not be installed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "-c", "gpu_check/pytest.ini", "--rootdir", "."]
MOLECULES = ROOT / "runs" / "molecules.pt"
SECONDS = 280  # Of one command on a GPU. The doubles may have few cores, and get ten times as long.
LATE = "It did not end in time."


def python(*arguments, deadline, threads=None, shown=False):
    """Return what it printed, unless that is ``shown``, and whether it ended well before the ``deadline``."""
    if time.monotonic() >= deadline:
        return LATE, False
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment.update({"OMP_NUM_THREADS": str(threads)} if threads else {})
    options = {"stdout": None if shown else subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **options) as process:
        try:
            return process.communicate(timeout=deadline - time.monotonic())[0] or "", process.returncode == 0
        except subprocess.TimeoutExpired:
            return LATE, False
        finally:
            with suppress(ProcessLookupError):  # With its own children, such as compilers and contestants.
                os.killpg(process.pid, signal.SIGKILL)


def run_case(name, deadline, seconds):
    """A process of its own, because a fault on a GPU can spoil all that the process does afterwards."""
    start = time.monotonic()
    output, is_well = python(*PYTEST, name, deadline=min(deadline, start + seconds), threads=1)
    has_passed = is_well and "1 passed" in output
    print(
        f"{'passed' if has_passed else 'FAILED'}  {name.split('::')[1]}, {time.monotonic() - start:.0f} s", flush=True
    )
    return "" if has_passed else f"\n{name}\n{output}"


def run_cases(args, deadline):
    listed, is_well = python(*PYTEST, "--collect-only", "-k", args.k, "gpu_check/cases.py", deadline=deadline)
    if not is_well:
        sys.exit(listed)
    # Those that compile take longest, and so go first.
    names = sorted((line for line in listed.splitlines() if "::" in line), key=lambda name: "True" not in name)
    with ThreadPoolExecutor(args.jobs) as pool:
        problems = list(filter(None, pool.map(partial(run_case, deadline=deadline, seconds=args.seconds / 2), names)))
    print(*problems, f"\n{len(names) - len(problems)} of {len(names)} cases passed.", sep="\n", flush=True)
    return not problems


def generated_molecules(count=4991):
    """Chains with a ring, whose sizes are spread like those of the NCI sample."""
    generator, records = torch.Generator().manual_seed(0), []
    for size in (2.7 + 0.44 * torch.randn(count, generator=generator)).exp().round().clamp(2, 122).long().tolist():
        atoms = torch.arange(size)
        bonds = torch.stack([atoms, (atoms + 1) % size])
        x, kinds = (torch.randint(4, (size, width), generator=generator).float() for width in (9, 3))
        edges = {"edge_index": torch.cat([bonds, bonds.flip(0)], 1), "edge_attr": kinds.repeat(2, 1)}
        records.append({"x": x, **edges, "y": x[:, :1].sum(0, keepdim=True) / 25})
    return records


def measure(args, deadline):
    with tempfile.TemporaryDirectory() as folder:
        graphs = MOLECULES if MOLECULES.exists() else Path(folder, "generated.pt")
        if graphs != MOLECULES:
            torch.save(generated_molecules(), graphs)
        kind = "the molecules of" if graphs == MOLECULES else "generated graphs of like sizes, as there is no"
        print(f"Measuring on {kind} runs/molecules.pt.\n", flush=True)
        race = ["benchmarks/epochs.py", "--accelerator=gpu", "--models=gine", "--batch-sizes=128", "--brief"]
        race += [f"--workers={min(args.jobs, 8)}", f"--turn-limit={args.seconds * 2 // 3}"]
        script = race if torch.cuda.is_available() else ["benchmarks/host.py", "--counts"]
        output, is_well = python(*script, "--graphs", graphs, deadline=deadline, shown=True)
    print(output)
    return is_well


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    on_gpu, parts = torch.cuda.is_available(), {"cases": run_cases, "speed": measure}
    parser.add_argument("part", nargs="?", choices=parts, help="by default both, or with -k the cases")
    parser.add_argument("-k", default="", help="only the cases that match, as for pytest")
    parser.add_argument("--jobs", type=int, default=max(1, min(cores * 3 // 4, 12)), help="cases that run at once")
    parser.add_argument("--seconds", type=int, default=SECONDS * (1 if on_gpu else 10), help="the limit of each part")
    args = parser.parse_args()
    if torch.__version__ < "2.11":
        sys.exit(f"CUDA graphs need torch 2.11 or later, and this is {torch.__version__}.")
    place = torch.cuda.get_device_name() if on_gpu else "No GPU: the cases run on the CPU doubles, and measure no GPU"
    print(f"{place}. torch {torch.__version__}\n", flush=True)
    start, chosen = time.monotonic(), [args.part] if args.part else ["cases", *["speed"] * (not args.k)]
    passed = [parts[name](args, time.monotonic() + args.seconds) for name in chosen]
    print(f"\n{'Passed' if all(passed) else 'FAILED'} in {time.monotonic() - start:.0f} s.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
