"""`make gpu-check`: each case of cases.py in a process of its own, the host's counts, and on a GPU the benchmark.

It needs torch 2.11, Lightning, PyG, torchmetrics and pytest. padlight itself need not be installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "-c", "gpu_check/pytest.ini", "--rootdir", "."]
MOLECULES = ROOT / "runs" / "molecules.pt"


def python(*arguments, threads=None, **options):
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment.update({"OMP_NUM_THREADS": str(threads)} if threads else {})
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, text=True, **options)


def run_case(name):
    """A process of its own, because a fault on a GPU can spoil all that the process does afterwards."""
    start = time.perf_counter()
    try:
        done = python(*PYTEST, name, threads=1, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300)
        problem = done.stdout if done.returncode or "1 passed" not in done.stdout else ""
    except subprocess.TimeoutExpired:
        problem = "It did not end within five minutes."
    print(
        f"{'FAILED' if problem else 'passed'}  {name.split('::')[1]}, {time.perf_counter() - start:.0f} s", flush=True
    )
    return problem and f"\n{name}\n{problem}"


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("-k", default="", help="only the cases that match, as for pytest, and no measurements")
    parser.add_argument("--jobs", type=int, default=max(1, min(cores // 2, 8)), help="cases that run at once")
    args = parser.parse_args()
    start, on_gpu = time.perf_counter(), torch.cuda.is_available()
    if torch.__version__ < "2.11":
        sys.exit(f"CUDA graphs need torch 2.11 or later, and this is {torch.__version__}.")
    place = torch.cuda.get_device_name() if on_gpu else "No GPU: the cases run on the CPU doubles, and measure no GPU"
    print(f"{place}. torch {torch.__version__}\n", flush=True)

    listed = python(*PYTEST, "--collect-only", "-k", args.k, "gpu_check/cases.py", capture_output=True)
    if listed.returncode:
        sys.exit(listed.stdout + listed.stderr)
    names = [line for line in listed.stdout.splitlines() if "::" in line]
    with ThreadPoolExecutor(args.jobs) as pool:
        problems = list(filter(None, pool.map(run_case, names)))
    print(*problems, f"\n{len(names) - len(problems)} of {len(names)} cases passed.\n", sep="\n", flush=True)

    has_failed = bool(problems)
    with tempfile.TemporaryDirectory() as folder:
        graphs = MOLECULES if MOLECULES.exists() else Path(folder, "generated.pt")
        if not args.k:
            if graphs != MOLECULES:
                torch.save(generated_molecules(), graphs)
            kind = "the molecules of" if graphs == MOLECULES else "generated graphs of like sizes, as there is no"
            print(f"Measuring on {kind} runs/molecules.pt.\n", flush=True)
            race = ["benchmarks/epochs.py", "--accelerator=gpu", "--models=gine", "--brief", f"--workers={args.jobs}"]
            script = race if on_gpu else ["benchmarks/host.py", "--counts"]
            has_failed |= bool(python(*script, "--graphs", graphs).returncode)
    print(f"\n{'FAILED' if has_failed else 'Passed'} in {time.perf_counter() - start:.0f} s.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
