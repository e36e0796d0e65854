"""Sizes that no real use comes near. Input past one is refused before it can exhaust the machine."""

import errno
import io
import os
import stat
from collections.abc import Iterable

from fed.utils.errors import UserError

# Each MOST_ constant, with its comment and the heading above it, is a row of docs/reference/limits.md.

# Images, folders and tables.
MOST_PIXELS = 300_000_000  # pixels in an image
MOST_COSTLY_PIXELS = 160_000_000  # pixels, with more than 8 bits a sample, or as WebP, AVIF or JPEG 2000
MOST_ELONGATION = 1_000  # the ratio of an image's sides, since a backbone scales the shorter one up
MOST_FILE_BYTES = 2 * 10**9  # bytes of an image, a table or a dataset's label file
MOST_IMAGES = 50_000_000  # a table's lines, or the files and folders under a folder, with links followed
MOST_FOLDER_DEPTH = 200  # levels of folders, from the root of the file system
MOST_COLUMNS = 20_000  # columns of a table
MOST_ROW_CHARACTERS = 1_000_000  # characters in a table's row. Python's own limit for a cell is 131,072

# Classes and clients.
MOST_CLASSES = 100_000  # classes of a dataset, an export or a list
MOST_CLIENTS = 100_000  # clients of a run
MOST_NAME_CHARACTERS = 1_000  # characters in the name of a class, a site or a key, or in a text between machines
MOST_LIST_LINES = 500_000  # lines of a file of class names, which may have blank lines and names that the data lacks
MOST_LIST_BYTES = 100 * 10**6  # bytes of such a file

# YAML and grids.
MOST_YAML_BYTES = 16 * 10**6  # bytes of a YAML file, with every alias written out
MOST_YAML_DEPTH = 50  # levels of a YAML file, or of a key's list
MOST_YAML_VALUES = 1_000_000  # values or lines of a YAML file, with every alias written out
MOST_CANDIDATES = 10_000  # candidates for one method of a grid
MOST_RUNS = 100_000  # runs of a grid, including those on validation
MOST_EXTENDED_GRIDS = 50  # grids in a chain of `extends`

# Config keys and flags.
MOST_EPOCHS = 1_000_000  # rounds, or epochs of any kind
MOST_VIEWS = 10_000  # views of an image
MOST_TEMPLATES = 1_000  # templates in a list, with its named sets written out
MOST_WORKERS = 1_000  # threads or processes, as in `DATALOADER.NUM_WORKERS` and `--jobs`
MOST_SEED = 2**64 - 1  # a seed
MOST_WHOLE_NUMBER = 100_000_000  # a whole number of either sign, in a key whose `Option` has no bound of its own
MOST_REAL_NUMBER = 1e38  # any other number in such a key, since fp32 holds little more
MOST_KEY_CHARACTERS = 100_000  # characters of a key's text
MOST_KEY_ENTRIES = 100_000  # entries of a key's list, with those of the lists inside it

# Exports.
MOST_EXPORT_BYTES = 4 * 10**9  # bytes of an export
MOST_TENSORS = 100_000  # tensors in an export
MOST_ONNX_BYTES = 2 * 10**9  # bytes of the image tower in fp32, for ONNX, since one such file holds little more

# Messages between machines.
MOST_MESSAGE_BYTES = 2 * 10**9  # bytes of a message, with its tensors
MOST_MESSAGE_TEXT_BYTES = 64 * 10**6  # bytes of its plain values, as JSON
MOST_JSON_DEPTH = 50  # levels of those values

# Floors: the sums of a few images' features can give each of them away. docs/privacy.md has the measurement.
FEWEST_IN_A_MEAN = 5
FEWEST_IN_A_LONE_MEAN = 8  # where the sums hold no other class


def read_within(path: str | os.PathLike[str], most: int = MOST_FILE_BYTES) -> bytes:
    """The file's bytes. Raises OSError, as for any other file that cannot be read, if it has more than `most`."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (Path.read_bytes takes twice as long on small files)
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            if status.st_size <= most:
                return file.read()
        elif len(content := io.BufferedReader(file).read(most + 1)) <= most:  # a pipe or a device tells no size
            return content
    raise OSError(errno.EFBIG, f"it is past the limit of {most:,} bytes")


def check_classes(count: int, source: object) -> None:
    """Raise UserError for more than `MOST_CLASSES` classes. The message names `source` as their origin."""
    if count > MOST_CLASSES:
        raise UserError(f"{source} has {count:,} classes, past the limit of {MOST_CLASSES:,}; check its labels")


def check_clients(count: int, source: object) -> None:
    """Raise UserError for more than `MOST_CLIENTS` clients. The message names `source` as their origin."""
    if count > MOST_CLIENTS:
        raise UserError(f"{source} makes {count:,} clients, past the limit of {MOST_CLIENTS:,}; group them")


def check_names(names: Iterable[str], source: object) -> None:
    """Raise UserError for a class's or a site's name that is too long. The message names `source` as its origin."""
    if len(longest := max(names, key=len, default="")) > MOST_NAME_CHARACTERS:
        raise UserError(
            f"{source} has a name past the limit of {MOST_NAME_CHARACTERS:,} characters; shorten {longest[:40]!r}…"
        )
