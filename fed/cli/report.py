"""Turn finished runs into tables and figures for a paper, or into a page of pictures."""

import argparse
import sys
from pathlib import Path

from fed.cli.flags import add_output
from fed.report.styles import STYLES
from fed.settings.values import names
from fed.utils.errors import refuse_first
from fed.utils.output import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="run folders, folders of them, or a benchmark's JSON"
    )
    add_output(parser, STYLES)
    parser.add_argument("--summary", action="store_true", help="one table of methods by datasets, with an average")
    parser.add_argument(
        "--columns",
        default="",
        metavar="NAMES",
        help="only these columns of each dataset, as in base,new,hm (a summary's default: Avg, HM or the last)",
    )
    parser.add_argument(
        "--add",
        default="",
        metavar="NAMES",
        help="more columns: uploaded (all that the clients send, in MB, or bytes in a CSV), seconds (of training and "
        "of testing, without encoding the plain images), worst (the lowest client's accuracy), calibration (the "
        "expected calibration error, over 15 bins)",
    )
    parser.add_argument("--against", default="", metavar="ROW", help="a paired t-test of each row against this one")
    parser.add_argument(
        "--pair-by",
        default="seeds",
        metavar="UNIT",
        help="pair the test by seeds (the default), datasets (with --summary) or clients",
    )
    parser.add_argument(
        "--label",
        default="",
        help="the LaTeX label (default tab:summary or tab:DATASET); several tables get LABEL:NAME",
    )
    parser.add_argument(
        "--long", action="store_true", help="a CSV with a line for each method, seed, client and stream"
    )
    parser.add_argument(
        "--figures",
        type=Path,
        metavar="FOLDER",
        help="also write the charts there, as TABLE.CHART.pdf and so on, at a page's width",
    )
    parser.add_argument("--figure-formats", default="", metavar="NAMES", help="any of pdf,svg,png; by default all")


def run(args: argparse.Namespace) -> None:
    from fed.report.collect import collect
    from fed.report.formats import as_csv
    from fed.report.layout import Layout
    from fed.report.render import render
    from fed.report.scores import long_records
    from fed.report.sheets import sheets_of
    from fed.report.tables import tables_of

    style = args.format or ("csv" if args.long and not args.output else None)
    output = Output.chosen(args.output, style, STYLES, args.overwrite)
    layout = Layout(args.summary, names(args.columns), names(args.add), args.against, args.pair_by)
    shapes_tables = args.summary or args.columns or args.add or args.against or args.label
    refuse_first(
        {
            "--long gives a CSV; write a .csv file, or drop --long": args.long and output.style != "csv",
            "--long lists every score, and makes no table; drop it, or the flags for tables": (
                args.long and shapes_tables
            ),
            "--figure-formats needs a folder; name one in --figures": args.figure_formats and not args.figures,
        }
    )
    output.check()
    collection = collect([path.expanduser() for path in args.paths])
    tables = tables_of(collection)
    sheets = sheets_of(tables, layout)
    text = as_csv(long_records(tables)) if args.long else render(collection.title, sheets, output.style, args.label)
    if args.figures:
        from fed.report.figure_files import write_figures  # matplotlib is slow to import

        written = write_figures(sheets, args.figures.expanduser(), names(args.figure_formats.lower()), args.overwrite)
        by_chart = {file.with_suffix(""): caption for file, caption in written.items()}
        for stem, caption in by_chart.items():  # not to standard output, which may hold the table
            print(f"Wrote {stem}.*: {caption}", file=sys.stderr)
    output.write(text)
