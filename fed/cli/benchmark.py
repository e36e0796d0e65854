"""Run a grid of datasets, methods and seeds. The same command finishes what is left of it."""

import argparse
import sys
from pathlib import Path

from fed.cli.flags import add_overrides
from fed.cli.numbers import number
from fed.settings.values import names, pairs
from fed.utils.limits import MOST_WORKERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grid", help="a YAML file, or a benchmark from `fedprompt list`")
    add_overrides(parser, "config keys for every run")
    parser.add_argument(
        "--datasets", action="append", metavar="NAME", help="a dataset in place of the grid's; repeat for more"
    )
    parser.add_argument("--seeds", help="seeds in place of the grid's, as in 1,2,3")
    parser.add_argument("--preset", help="a preset in place of the grid's")
    parser.add_argument(
        "--output-dir",
        default="output/benchmarks",
        help="default %(default)s; grids with the same folder share their runs",
    )
    parser.add_argument("--no-choice", action="store_true", help="keep the preset's values where the grid would choose")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")
    parser.add_argument(
        "--gpus", default="", metavar="IDS", help="one run at a time on each of these GPUs, as in 0,1,2,3"
    )
    parser.add_argument(
        "--jobs",
        type=number(int, 1, MOST_WORKERS),
        metavar="N",
        help="how many runs at once; with --gpus, they take the GPUs in turn",
    )
    parser.add_argument(
        "--slurm",
        nargs="?",
        const="",
        metavar="NAME=VALUE,...",
        help="a SLURM job for each run, with submitit's parameters, as in slurm_partition=gpu "
        "(default: one GPU, 8 cores, 24 hours, 16 jobs at once)",
    )


def run(args: argparse.Namespace) -> None:
    from fed.grids.benchmark import describe_plan, run_benchmark
    from fed.grids.grid import read_grid
    from fed.grids.plan import Plan
    from fed.grids.workers import make_workers

    grid = read_grid(args.grid, pairs(args.overrides)).amended(args.datasets, args.seeds, args.preset, args.no_choice)
    plan = Plan(grid, Path(args.output_dir).expanduser().resolve())
    if args.dry_run:
        print(describe_plan(plan))
        return
    outcome = run_benchmark(plan, make_workers(names(args.gpus), args.jobs, args.slurm, plan.root))
    if outcome.report:
        print(f"\n{outcome.report}")
    if outcome.failures:
        print("\nThese failed; the same command tries them again:", *outcome.failures, sep="\n  ", file=sys.stderr)
    if not outcome.is_success:
        raise SystemExit(1)
