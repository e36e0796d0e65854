"""Input past a limit gets one line that names the limit."""

import pytest

import support
from fed.cli.main import main
from fed.data.dataset import Datum
from fed.data.images import Picture
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.text import read_text

MULTIPLYING = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAINED = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}}}\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MULTIPLYING, "1,000,000 values"),
        (CHAINED, "50 levels"),
        ("FED: &own {ROUNDS: *own}", "50 levels"),
        ("FED: " + "[" * 5000 + "]" * 5000, "50 levels"),
        ("DATASET:\n  TEMPLATE: {}", "needs quotes"),
    ],
    ids=["multiplying", "chained", "inside itself", "deep", "bare template"],
)
def test_yaml(tmp_path, text, said):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=said):
        read_yaml(tmp_path / "config.yaml")


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "config.yaml").write_text("A: &both {LR: 1}\nB: {<<: *both, TEMPLATE: '{}'}")
    assert read_yaml(tmp_path / "config.yaml") == {"A.LR": 1, "B.LR": 1, "B.TEMPLATE": "{}"}


@pytest.mark.parametrize(
    "read", [lambda file: read_text(file, "the table"), lambda file: Picture.of(Datum(impath=str(file)))]
)
def test_a_huge_file_is_not_read(tmp_path, read):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2 * 10**9 + 1)
    with pytest.raises(UserError, match="limit of 2,000,000,000 bytes"):
        read(tmp_path / "huge")


@pytest.mark.parametrize("key", ["FED.ROUNDS", "FED.LOCAL_EPOCHS", "TTA.VIEWS", "TRAINER.PROMPTFL.N_CTX"])
def test_a_mistyped_number(images, backbone, tmp_path, refusal, key):
    assert "must be at most" in refusal(main, support.arguments(images, backbone, tmp_path / "run", key, 10**9))


def test_a_long_cell(backbone, tmp_path, refusal):
    (table := tmp_path / "table.csv").write_text(f"path,label\na.png,{'x' * 200_000}\n")
    assert "131,072 characters" in refusal(main, support.arguments(table, backbone, tmp_path / "run"))


def test_a_grid_with_too_many_candidates(tmp_path, refusal):
    keys = ", ".join(f"KEY{number}: {list(range(10))}" for number in range(8))
    (grid := tmp_path / "grid.yaml").write_text(
        f"trainer: PromptFL\ndatasets: [cifar100]\nmethods:\n  PromptFL:\n    choose: {{{keys}}}"
    )
    assert "100,000,000 candidates" in refusal(main, ["benchmark", str(grid), "--dry-run"])


def test_deep_folders(backbone, tmp_path, refusal):
    data = support.write_images(tmp_path / "data", support.CLASSES[:2])
    data.joinpath(support.CLASSES[0], *"d" * 250).mkdir(parents=True)
    assert "200 levels" in refusal(main, support.arguments(data, backbone, tmp_path / "run"))
