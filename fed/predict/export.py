"""Writes a run's model as one file that `predict` takes."""

from dataclasses import replace
from pathlib import Path

from fed.clip.weights import absolute_name
from fed.data.sides import summary_of
from fed.predict.model import LoadedModel
from fed.runs.dealing import trained_in
from fed.runs.stored import StoredRun
from fed.settings.keys import default_values
from fed.settings.values import nest
from fed.utils.errors import UserError


def export_model(
    folder: Path, destination: Path, *, method: str, client: str, mean_of_clients: bool, backbone: str
) -> list[str]:
    """Write the global model, or that of one `client`. Returns what to tell the user."""
    if destination.suffix != ".safetensors":
        raise UserError(f"{destination} does not end in .safetensors; name such a file, or pass --format coop")
    if destination.exists():
        raise UserError(f"{destination} exists already; remove it, or name another file")
    run = StoredRun(folder)
    model = LoadedModel.load(folder, client=client, method=method, backbone=backbone)
    portable, personal = model.portable, list(model.pool.initial_personal)
    is_mean = not (client or model.pool.has_personal_parameters or run.is_servers)
    if personal and is_mean and not mean_of_clients:
        raise UserError(
            f"{portable.method} needs what its clients keep to themselves ({', '.join(personal)}); pass "
            f"--mean-of-clients to put the mean of that in the file, or --client with {run.choice_of_clients()}"
        )
    trained = trained_in(folder, nest(default_values() | run.values))
    trained_on = {} if trained is None else summary_of(trained)
    replace(portable, backbone=absolute_name(backbone or portable.backbone), trained_on=trained_on).write(destination)
    lines = [f"Wrote {destination}: {portable.whose()}, for {len(portable.classes)} classes"]
    if client and (others := model.pool.trainer.holds_from_other_clients):
        lines.append(f"It also holds {others}, without which this model does not work.")
    return lines
