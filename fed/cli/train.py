"""Train, personalise and adapt, then print the table. The same command resumes a run."""

import argparse
from pathlib import Path

from fed.cli.flags import add_key_flag, add_overrides, add_preset, add_update, chosen_values
from fed.cli.numbers import number
from fed.utils.errors import UserError
from fed.utils.limits import MOST_EPOCHS
from fed.utils.output import is_as_written, write_with_receipt

_PAGE = "report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_key_flag(parser, "--dataset", help="names from `fedprompt list`, image folders or CSVs, with commas")
    add_preset(parser)
    parser.add_argument("--dataset-config-file", metavar="YAML", help="config keys that win over the preset")
    parser.add_argument("--config-file", metavar="YAML", help="config keys that win over the dataset's file")
    for flag in ("--root", "--output-dir", "--seed", "--trainer", "--backbone", "--resume", "--head"):
        add_key_flag(parser, flag)
    for flag in ("--transforms", "--source-domains", "--target-domains"):
        add_key_flag(parser, flag, nargs="+")
    add_update(parser, "an earlier run, to train again with its settings and weights on the data as it is now")
    parser.add_argument("--model-dir", default="", help="an earlier run, ours or CoOp's, whose training this one takes")
    parser.add_argument("--eval-only", action="store_true", help="run no training round")
    parser.add_argument(
        "--load-epoch", type=number(int, 0, MOST_EPOCHS), metavar="N", help="which of the checkpoints in --model-dir"
    )
    parser.add_argument(
        "--no-train", action="store_true", help="check the settings, data, weights and output folder, and stop"
    )
    parser.add_argument("--report", action="store_true", help=f"also write {_PAGE}, with charts, in the run folder")
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    chosen = chosen_values(args, args.dataset_config_file, args.config_file)
    if args.update and (args.model_dir or args.eval_only):
        raise UserError("--update trains again; drop --model-dir and --eval-only")
    from fed.runs.reuse import Source
    from fed.runs.simulation import simulated_run
    from fed.runs.updating import as_update

    chosen, preset = as_update(args.update, chosen, args.preset) if args.update else (chosen, args.preset)
    checked_run = simulated_run(chosen, preset, Source(args.model_dir, args.eval_only, args.load_epoch))
    if args.no_train and not args.eval_only:
        checked_run.rehearse()
        print("The settings, data and weights are in order. Nothing was trained.")
    else:
        checked_run.execute()
        if args.report:
            _write_page(checked_run.folder)


def _write_page(folder: Path) -> None:
    from fed.report.collect import collect
    from fed.report.page import as_html
    from fed.report.sheets import sheets_of
    from fed.report.tables import tables_of

    page = folder.absolute() / _PAGE
    if page.exists() and not is_as_written(page):
        print(f"{page} may have been edited, so it is left as it is. Move it away to get a new one.")
        return
    collection = collect([folder], nested=False)
    write_with_receipt(page, as_html(collection.title, sheets_of(tables_of(collection))).encode())
    print(f"Open in a browser: {page}")
