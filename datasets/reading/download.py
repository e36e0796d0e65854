"""Downloads. Each is fetched and unpacked in a hidden folder, and moved into place only when complete."""

import io
import json
import logging
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from torchvision.datasets.utils import check_integrity, download_url

from fed import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One download.

    Args:
        url: where it comes from.
        gives: the files and folders that it adds to the dataset's folder.
        archive: the archive's file name, or "" if the download is itself the file in `gives`.
        md5: its checksum, if one is published.
        within: the folder or inner archive, inside the archive, that holds `gives`.
    """

    url: str
    gives: tuple[str, ...]
    archive: str = ""
    md5: str | None = None
    within: str = ""


def drive(file_id: str) -> str:
    """The URL of a file on Google Drive."""
    return f"https://drive.google.com/file/d/{file_id}/view"


def download(sources: Sequence[Source], folder: Path) -> None:
    """Download, in order, the sources that the folder lacks. Nothing already there is replaced."""
    staging = folder / ".fedprompt-download"
    for source in sources:
        if _is_present(source, folder):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(staging.with_suffix(".lock")):
            if _is_present(source, folder):
                continue
            shutil.rmtree(staging, ignore_errors=True)  # left by a killed download
            staging.mkdir()
            try:
                _move_in(_stage(source, folder, staging), source, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def _is_present(source: Source, folder: Path) -> bool:
    return all((folder / name).exists() for name in source.gives)


def _stage(source: Source, folder: Path, staging: Path) -> Path:
    """Fetch and unpack the source under `staging`, and return the folder that holds its files."""
    name = source.archive or source.gives[0]
    file = folder / name
    if not check_integrity(file, source.md5):  # a good copy that the user fetched is used instead
        file = staging / name
        _fetch(source, file, folder)
    try:
        if not source.archive:
            if file.suffix == ".json":  # split files have no published checksum, so check that they parse
                json.loads(file.read_bytes())
            return staging
        content = _unpack(file, staging / "outer") / source.within
        return _unpack(content, staging / "inner") if content.is_file() else content
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(
            f"{name} from {source.url} is damaged or unsafe to unpack ({error}); "
            f"try again, or put a good copy in {folder}"
        ) from error


def _fetch(source: Source, file: Path, folder: Path) -> None:
    try:
        # torchvision draws its download bar even into a log file.
        with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            download_url(source.url, file.parent, file.name, source.md5)
    except Exception as error:  # urllib, torchvision and gdown share no narrower base
        raise UserError(
            f"could not download {source.url} ({error}); try again, or fetch it yourself as {folder / file.name}"
        ) from error


def _unpack(archive: Path, target: Path) -> Path:
    log.info(f"Unpacking {archive.name}")
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as opened:  # shutil would skip every name that holds "..", such as cat..jpg
            opened.extractall(target)  # makes no links, and writes nothing outside the target
    elif hasattr(tarfile, "data_filter"):
        shutil.unpack_archive(archive, target, "tar", filter="data")  # "tar" detects any compression
    else:
        raise UserError(f"unpacking {archive.name} safely needs Python 3.11.4 or later; upgrade, or unpack it yourself")
    return target


def _move_in(content: Path, source: Source, folder: Path) -> None:
    if lacking := [name for name in source.gives if not (content / name).exists()]:
        raise UserError(f"{source.url} holds no {lacking[0]}; find it elsewhere and put it in {folder}")
    for name in source.gives:
        if not (folder / name).exists() and not (folder / name).is_symlink():
            (content / name).rename(folder / name)
