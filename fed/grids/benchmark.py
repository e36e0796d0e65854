"""`fedprompt benchmark`."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from tabulate import tabulate

from fed.grids.grid import Grid, read_grid, seeds_in
from fed.grids.jobs import Job
from fed.grids.plan import Plan
from fed.grids.schedule import diverged, run_plan, write_index
from fed.grids.workers import CONSOLE, Cluster, Processes, Workers
from fed.report.collect import collect
from fed.report.formats import as_text
from fed.report.tables import tables_of
from fed.settings.values import names, pairs
from fed.utils.errors import UserError

_CLUSTER_SLOTS = 16


def benchmark(parser: argparse.ArgumentParser, arguments: list[str], train: Callable[[list[str]], object]) -> None:
    parser.add_argument("grid", help="a YAML file, or a benchmark from `fedprompt list`")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys for every run")
    parser.add_argument("--datasets", action="append", metavar="NAME", help="in place of the grid's; repeat for more")
    parser.add_argument("--seeds", help="in place of the grid's, as in 1,2,3")
    parser.add_argument("--preset", help="in place of the grid's")
    parser.add_argument("--output-dir", default="output/benchmarks", help="grids with the same one share their runs")
    parser.add_argument("--no-choice", action="store_true", help="keep the preset's values where the grid would choose")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")
    parser.add_argument("--gpus", default="", metavar="IDS", help="one run at a time on each, as in 0,1,2,3")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once")
    parser.add_argument("--slurm", nargs="?", const="", metavar="NAME=VALUE,...", help="with submitit's parameters")
    args = parser.parse_intermixed_args(arguments)

    plan = Plan(_grid(args), Path(args.output_dir).expanduser().resolve())
    if args.dry_run:
        print(_shown(plan))
        return
    failures = run_plan(plan, _workers(args, plan.root, train))
    cells = list(plan.cells(diverged(failures)))
    index = write_index(plan, cells)
    tables = tables_of(collect([index])) if any(job.is_done for cell in cells for job in cell.runs) else []
    if tables:
        print(f"\n{plan.grid.title}\n\n{as_text(tables)}\n\nFor other formats: fedprompt report {index}")
    trouble = [f"{cause} ({folder / CONSOLE})" for folder, cause in failures.items()]
    trouble += [
        f"{cell.entry.label} on {cell.dataset}: not run, since a choice that it needs is still open"
        for cell in cells
        if cell.chosen is None
    ]
    if trouble:
        print("\nThese failed; the same command tries them again:", *trouble, sep="\n  ", file=sys.stderr)
    if trouble or any(table.failed_check for table in tables):
        raise SystemExit(1)


def _grid(args: argparse.Namespace) -> Grid:
    grid = read_grid(args.grid, pairs(args.overrides))
    return replace(
        grid,
        datasets=tuple(dict.fromkeys(args.datasets or grid.datasets)),
        seeds=grid.seeds if args.seeds is None else seeds_in(args.seeds),
        preset=args.preset or grid.preset,
        entries=tuple(replace(entry, candidates=()) if args.no_choice else entry for entry in grid.entries),
    )


def _workers(args: argparse.Namespace, root: Path, train: Callable[[list[str]], object]) -> Workers:
    gpus = names(args.gpus)
    if args.jobs is not None and args.jobs < 1:
        raise UserError(f"--jobs is {args.jobs}; it must be at least 1")
    if args.slurm is not None:
        if gpus:
            raise UserError("the cluster chooses the GPUs; drop --gpus or --slurm")
        return Cluster(args.jobs or _CLUSTER_SLOTS, root / "submitit", _parameters(args.slurm))
    gpus = _devices(gpus)
    slots = args.jobs or len(gpus) or 1
    if slots == 1 and not gpus:
        return Workers(train)
    return Processes([gpus[slot % len(gpus)] if gpus else "" for slot in range(slots)])


def _devices(gpus: list[str]) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. With a wrong name a run would see no GPU, and go on without one."""
    numbers = list(map(str, range(torch.cuda.device_count()))) if gpus else []
    if wrong := [gpu for gpu in gpus if gpu not in numbers]:
        cure = f"list some of {','.join(numbers)}" if numbers else "none is visible, so use --jobs instead"
        raise UserError(f"--gpus names {wrong[0]!r}, which is no GPU here; {cure}")
    visible = names(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or numbers
    return [visible[int(gpu)] for gpu in gpus]


def _parameters(given: str) -> dict[str, object]:
    """A comma with no NAME= after it belongs to a value, as in slurm_partition=a,b."""
    parameters: dict[str, object] = {}
    for pair in filter(None, re.split(r",\s*(?=\w+=)", given)):
        name, is_pair, value = pair.partition("=")
        if not is_pair:
            raise UserError(f"--slurm is {given!r}; write NAME=VALUE pairs, as in slurm_partition=gpu,timeout_min=600")
        parameters[name] = int(value) if value.isdecimal() else value
    return parameters


def _shown(plan: Plan) -> str:
    lines, earlier = [], list[Job]()
    for cell in plan.cells():
        for job in (*cell.trials, *cell.runs):
            lines.append((job.title, _state(job, earlier), str(job.folder.relative_to(plan.root))))
            earlier.append(job)
        if cell.chosen is None:
            runs = f"{len(plan.grid.seeds)} on test"
            if unlisted := len(cell.entry.candidates) - len(cell.trials):
                runs = f"{unlisted} on validation, then {runs}"
            lines.append((f"{cell.entry.label} on {cell.dataset}: {runs}", "waits for a choice", ""))
    return f"{plan.grid.title}\n\n{tabulate(lines, ['Run', 'Plan', f'In {plan.root}'])}"


def _state(job: Job, earlier: list[Job]) -> str:
    if job.is_done or any(job.folder == other.folder for other in earlier):
        return "done" if job.is_done else "same as one above"
    if job.folder.is_dir():
        return "resume"
    if not job.trains:
        return "score"
    stage = job.stages[-1]
    return "reuse training" if job.finished_with(stage) or any(job.shares(stage, one) for one in earlier) else "train"
