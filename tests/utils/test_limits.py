"""Input past a limit gets one line that names the limit."""

import os
import struct
import subprocess
import sys
import zlib

import pytest

import support
from fed.cli.main import main
from fed.data.dataset import Datum
from fed.data.files import find_images
from fed.data.images import Picture, read_pictures
from fed.datasets.reading.name_tables import read_class_names
from fed.datasets.reading.tables import read_image_table
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.limits import read_within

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
        (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 1000}]", "16,000,000 characters"),
        ('a: "\\uDC80"\nb: ' + "[" * 60 + "]" * 60, "50 levels"),
        (f"? {'K' * 2000}\n: {{A: 1}}", "1,000 characters"),
    ],
    ids=["multiplying", "chained", "inside itself", "deep", "bare template", "long aliases", "odd escape", "long key"],
)
def test_yaml(tmp_path, text, said):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=said):
        read_yaml(tmp_path / "config.yaml")


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "config.yaml").write_text("A: &both {LR: 1}\nB: {<<: *both, TEMPLATE: '{}'}")
    assert read_yaml(tmp_path / "config.yaml") == {"A.LR": 1, "B.LR": 1, "B.TEMPLATE": "{}"}


@pytest.mark.parametrize("read", [read_image_table, lambda file: Picture.of(Datum(impath=str(file)))])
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


def test_a_pipe_is_read_only_up_to_the_limit():
    def piped(content):
        reading, writing = os.pipe()
        os.write(writing, content)
        os.close(writing)
        try:
            return read_within(f"/dev/fd/{reading}", 4)
        finally:
            os.close(reading)

    assert piped(b"four") == b"four"
    with pytest.raises(OSError, match="limit of 4 bytes"):
        piped(b"seven")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("path,label\n" + "\r" * 50_000_001, "50,000,000 lines"),
        ("path,label\n" + "a," * 20_001, "20,000 columns"),
        ("," * 1_000_001, "1,000,000 characters"),
        ("path,label\n" + '"\n",' * 300_000, "line 2 .* 1,000,000 characters"),
        (f"path,label,site\na.png,cat,{'x' * 1001}", "line 2 .* 1,000 characters"),
    ],
    ids=["lines", "columns", "one line", "one row of many lines", "name"],
)
def test_tables(tmp_path, text, said):
    (tmp_path / "table.csv").write_bytes(text.encode())
    with pytest.raises(UserError, match=said):
        read_image_table(tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("text", "said"), [("a,b\n" * 500_001, "500,000 lines"), (f"a,{'x' * 1001}", "1,000 char")], ids=["lines", "name"]
)
def test_tables_of_class_names(tmp_path, text, said):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(UserError, match=said):
        read_class_names(tmp_path / "names.csv", ["a"])


def test_links_that_multiply(tmp_path):
    for level in range(31):
        (tmp_path / str(level)).mkdir()
        for name in "ab" if level else "":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level - 1))
    (tmp_path / "0/x.png").touch()
    assert find_images(tmp_path / "2") == [tmp_path / f"2/{way}/x.png" for way in ("a/a", "a/b", "b/a", "b/b")]
    with pytest.raises(UserError, match="limit of 50,000,000 files and folders"):
        find_images(tmp_path / "30")


def test_one_unreadable_image_gets_one_line(tmp_path, caplog):
    (tmp_path / "over.png").write_bytes(png_header(13_000, 16, 6))
    with pytest.raises(UserError, match=r"over\.png"):
        read_pictures([Datum(str(tmp_path / "over.png"))])
    assert not caplog.messages


def png_header(side, bits, colours):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, colours, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("colours", [0, 2, 6], ids=["grey", "RGB", "RGBA"])
def test_a_deep_image_has_a_lower_limit(colours):
    with pytest.raises(UserError, match="limit of 160,000,000 pixels"):
        Picture.in_memory(png_header(13_000, 16, colours), "deep")


@pytest.mark.processes
def test_pillow_adds_no_warning_to_a_refusal(tmp_path):
    """In a process of its own, since pytest replaces the filters of warnings."""
    (tmp_path / "over.png").write_bytes(png_header(18_000, 8, 6))
    program = """
import sys
from fed.data.decoding import check
try:
    check(open(sys.argv[1], "rb").read())
except ValueError as error:
    sys.exit(str(error))
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "over.png"], capture_output=True, check=False)
    assert ended.stderr.decode().splitlines() == ["its 18000 × 18000 are past the limit of 300,000,000 pixels"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("benchmark cote_table1 --jobs 1000000000", "at most 1,000"),
        (f"benchmark cote_table1 --seeds {'9' * 5000}", "a seed is past the limit"),
        ("cache trim --max-gb inf", "at most 100,000,000"),
        ("cache trim --unused-days nan", "at least 0"),
    ],
    ids=["jobs", "seeds", "size", "days"],
)
def test_flags(refusal, words, said):
    assert said in refusal(main, words.split())
