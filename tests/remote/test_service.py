"""The compose file's own commands, run on loopback with its mounts as folders. No container is started."""

import re
import shlex

import pytest
import yaml

from fed.cli.main import main
from machines import Command, free_port, results_of, write_sites
from support import ROOT

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
SITES = "east", "north", "south"


def words_of(service, folder, **variables):
    def filled(text):
        return re.sub(r"\$\{(\w+):-(.*?)\}", lambda found: variables.get(found[1], found[2]), text)

    mounts = {
        inside: folder / outside for outside, inside, *_ in (filled(one).split(":") for one in service["volumes"])
    }
    for word in shlex.split(filled(service["command"])):
        top, _, rest = word[1:].partition("/")
        yield str(mounts[f"/{top}"] / rest) if word.startswith("/") and f"/{top}" in mounts else word


def test_a_site_mounts_only_its_own_key_images_and_state():
    assert SERVICES.keys() == {"keys", "server", *SITES}
    for site in SITES:
        assert all(site in volume for volume in SERVICES[site]["volumes"])
        assert [volume.endswith(":ro") for volume in SERVICES[site]["volumes"]] == [True, True, False]


@pytest.mark.processes
def test_the_services_train_tally(tmp_path, backbone):
    write_sites(tmp_path / "service/images", SITES)
    main(list(words_of(SERVICES["keys"], tmp_path)))
    port, weights = free_port(), f"--backbone {backbone}"
    extra = {
        "SERVER_ARGS": f"{weights} --listen 127.0.0.1 --port {port} FED.SAFEGUARDS none",
        "SITE_ARGS": f"{weights} --server 127.0.0.1:{port} --fewest-images 4",
    }
    commands = [
        Command(list(words_of(SERVICES[name], tmp_path, **extra)), tmp_path / f"{name}.txt")
        for name in ("server", *SITES)
    ]
    try:
        for command in commands:
            command.ends()
    finally:
        for command in commands:
            command.lose_power()
    rounds = results_of(tmp_path / "service/server/run")["rounds"]["Tally"]
    assert [record["clients"] for record in rounds] == [3, 3]
    assert all(results_of(tmp_path / "service" / site / "run")["methods"]["Tally"] for site in SITES)
