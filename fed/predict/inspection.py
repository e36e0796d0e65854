"""`fedprompt inspect`."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from tabulate import tabulate
from torch import Tensor
from torch.nn import functional as F

from fed.clip.backbone import Backbone
from fed.evaluation.metrics import summed
from fed.evaluation.table import heading, table
from fed.federation.loop import rounds_done
from fed.predict.predictor import Predictor
from fed.runs.folder import is_in_use, only_keys
from fed.runs.method import CHECKPOINT
from fed.runs.stored import StoredRun
from fed.utils.errors import UserError, unknown
from fed.utils.files import read_json
from fed.utils.text import printable

_WORST_CLASSES, _NEAREST_WORDS = 5, 5


def inspect_run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Show a run's settings and state, its clients, where it does worst, and the words nearest its tokens."""
    parser.add_argument("run", type=Path, help="a run folder, finished or not")
    parser.add_argument("--row", default="", help="which row of its table (default: the named trainer's last)")
    parser.add_argument("--client", default="", help="a site or a client's number, for its own classes and tokens")
    parser.add_argument("--backbone", default="", help="where the run's weights are now")
    args = parser.parse_args(arguments)
    run = StoredRun(args.run.expanduser())
    client = args.client and run.client(args.client)
    row = _row(run, args.row) if run.is_finished else ""

    settings = {"backbone": run.backbone, "dataset": run.values["DATASET.NAME"]} | only_keys(run.record["settings"])
    settings.pop("DATASET.NAME", None)
    _show("Settings, where they are not the defaults", _table(settings.items(), (), "plain"))
    _show("State", "\n".join(_state(run)))
    if not row:
        _show("Clients", _clients(run, {}))
        return
    print(table(run.results).strip(), end="\n\n")
    _show(f"Clients, scored with {row}", _clients(run, run.results["clients"][row]))
    _show(f"Worst classes of {f'client {run.title(client)}' if client else 'all clients'}", _worst(run, row, client))
    try:
        predictor = Predictor(
            run.folder, client=args.client, method=run.results["rows"][row]["method"], backbone=args.backbone
        )
    except UserError as error:
        print(f"The learned tokens are not shown: {error}")
        return
    state = predictor.portable.own if run.results["rows"][row]["personalised"] else predictor.portable.trained
    for name, context in predictor._model.contexts(state, predictor._classes).items():
        _show(
            f"Words nearest to each token of {name}, with their cosines",
            _words(predictor._model.trainer.clip, context),
        )


def _row(run: StoredRun, asked: str) -> str:
    rows = run.results["rows"]
    if asked and asked not in rows:
        raise unknown("row", asked, rows)
    return asked or [name for name, about in rows.items() if about["method"] == run.method("")][-1]


def _show(title: str, text: str) -> None:
    print(printable(title), text, sep="\n", end="\n\n")


def _table(rows: Iterable[Iterable[object]], headings: Sequence[str], style: str = "simple") -> str:
    cells = [
        [f"{cell:.2f}" if headings and isinstance(cell, float) else printable(cell) for cell in row] for row in rows
    ]
    return tabulate(cells, list(map(printable, headings)), style, disable_numparse=True)


def _state(run: StoredRun) -> Iterator[str]:
    if run.is_finished:
        yield f"Finished; its last attempt took {sum(run.results['timings'].values()):.0f} s."
        return
    yield "Running." if is_in_use(run.folder) else "Stopped before its end; run the same command to carry on."
    for method in run.record["methods"]:
        folder = run.folder / method
        tuned, scored = (len(list(folder.glob(f"clients/*/{files}"))) for files in ("personalised.*", "scores-*"))
        yield f"{method}: {rounds_done(folder / CHECKPOINT)} rounds saved, {tuned} clients fine-tuned, {scored} scores."


def _clients(run: StoredRun, scores: dict[str, dict[str, dict[str, float]]]) -> str:
    """Under a partition by site each client has one column, which bears its site's name."""
    clients, sizes = run.record["clients"], run.results["training_images"] if run.is_finished else {}
    is_single = all(len(streams) == 1 for streams in scores.values())
    own = {name: {"accuracy" if is_single else key: one for key, one in of.items()} for name, of in scores.items()}
    columns = list(dict.fromkeys(column for streams in own.values() for column in streams))
    rows = []
    for name, about in clients.items():
        found = [own[name].get(column) for column in columns]
        cells = [f"{one['accuracy']:.2f} of {one['total']}" if one else "" for one in found]
        rows.append([run.title(name), sizes.get(name, about.get("training_images", "")), *cells])
    text = _table(rows, ["Client", "Training images", *map(heading, columns)])
    means = {name: fmean(one["accuracy"] for one in streams.values()) for name, streams in own.items() if streams}
    if len(means) < 2:
        return text
    worst = min(means, key=means.__getitem__)
    return f"{text}\nThe worst client is {printable(run.title(worst))}, at {means[worst]:.2f}%."


def _worst(run: StoredRun, row: str, client: str) -> str:
    """Over all that was scored, bar Mix, which repeats the other streams."""
    folder, name = run.folder / run.results["rows"][row]["method"], f"scores-{row}.json"
    files = [folder / "clients" / one / name for one in ([client] if client else run.record["clients"])]
    files += [folder / name] if run.results["held_out"][row] and not client else []
    by_column = [pair for file in filter(Path.is_file, files) for pair in read_json(file).get("classes", {}).items()]
    repeating = "mix" if run.results["protocol"] == "BRFL" else None
    counts = summed(pair for column, classes in by_column if column != repeating for pair in classes.items())
    if not counts:
        return "The run holds no scores by class."
    rows = sorted((100 * correct / total, -total, label, correct) for label, (correct, total) in counts.items())
    worst = [[label, accuracy, f"{correct} of {-total}"] for accuracy, total, label, correct in rows[:_WORST_CLASSES]]
    return _table(worst, ["Class", "Accuracy", "Correct"])


def _words(clip: Backbone, context: Tensor) -> str:
    """By angle. By distance, the few shortest embeddings in CLIP's vocabulary are nearest to almost any token."""
    nearest = (F.normalize(context) @ F.normalize(clip.text.tower.token_embedding.weight).T).topk(_NEAREST_WORDS)
    rows = [
        [number, *(f"{clip.text.word(token)} ({cosine:.2f})" for cosine, token in zip(*pair, strict=True))]
        for number, pair in enumerate(zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True), 1)
    ]
    return _table(rows, (), "plain")
