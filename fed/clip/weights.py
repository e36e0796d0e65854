"""From MODEL.BACKBONE.NAME to an open_clip model with its trained weights."""

import hashlib
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.factory import load_state_dict

from fed.utils.errors import UserError, unknown
from fed.utils.tensor_files import Tensors

log = logging.getLogger(__name__)

# The SHA-256 of each TorchScript file that OpenAI published.
OPENAI_FILES = {
    "afeb0e10f9e5a86da6080e35cf09123aca3b358a0c3e3b6c78a7b63bc04b6762": "RN50",
    "8fa8567bab74a42d41c5915025a8e4538c3bdbe8804a470a72f30b0d94fab599": "RN101",
    "7e526bd135e493cef0776de27d5f42653e6b4c8bf9e0f653bb11773263205fdd": "RN50x4",
    "52378b407f34354e150460fe41077663dd5b39c54cd0bfd2b27167a4a06ec9aa": "RN50x16",
    "be1cfb55d75a9666199fb2206c106743da0f6468c9d327f3e0d0a543a9919d9c": "RN50x64",
    "40d365715913c9da98579312b702a82c18be219cc2a73407c4526f58eba950af": "ViT-B-32",
    "5806e77cd80f8b59890b7e101eabd078d9fb84e6937f9e85e4ecb61988df416f": "ViT-B-16",
    "b8cca3fd41ae0c99ba7e8951adf17d267cdb84cd88be6f7c2e0eca1737a03836": "ViT-L-14",
    "3035c92b350959924f9f00213499208652fc7ea050643e8b385c2dac08641f02": "ViT-L-14-336",
}
_OPENAI_SIZE_KEYS = ("input_resolution", "context_length", "vocab_size")
_OPENAI_IN_NAME = re.compile(r"[._:-]openai($|[./])|^hf-hub:openai/", re.IGNORECASE)
_CONFIG_FILE = "open_clip_config.json"
_HOW_TO_SUPPLY = "set MODEL.BACKBONE.NAME to a local open_clip folder or a weights file such as OpenAI's ViT-B-16.pt"


@dataclass(frozen=True)
class _Source:
    model_name: str  # as open_clip takes it: an architecture, hf-hub:… or local-dir:…
    tag: str | None = None
    weights: Tensors | None = None
    quick_gelu: bool = False


def load_model(name: str) -> tuple[Any, Any]:
    """The open_clip model and its tokenizer. Raises a UserError if the weights cannot be loaded."""
    try:
        with quiet_libraries():
            source = _locate(name)
            model = open_clip.create_model(
                source.model_name,
                source.tag,
                load_weights=source.weights is None,
                require_pretrained=source.weights is None,
                force_quick_gelu=source.quick_gelu,
                pretrained_text=False,
            )
            if source.weights is not None:
                model.load_state_dict(source.weights)
            return model, open_clip.get_tokenizer(source.model_name)
    except UserError:
        raise
    except Exception as error:  # the hub, torch and safetensors share no narrower base class
        cause = " ".join(str(error).split())[:240]
        raise UserError(f"cannot load the weights of backbone {name!r} ({cause}); {_HOW_TO_SUPPLY}") from error


def absolute_name(name: str) -> str:
    """The backbone's name with any path made absolute, so that it works from any folder."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def openai_model(name: str) -> str:
    """The architecture, such as "ViT-B-16", if the name is sure to give OpenAI's weights, else ""."""
    if (path := Path(name).expanduser()).is_file():
        return OPENAI_FILES.get(_sha256(path), "")
    return _openai_architecture(re.sub(r"(-quickgelu)?[:/]openai$", "", name)) or ""


def _locate(name: str) -> _Source:
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith("hf-hub:"):
        return _Source(name, quick_gelu=bool(_OPENAI_IN_NAME.search(name)))
    if architecture := _openai_architecture(name):
        downloaded_by_coop = Path.home() / ".cache" / "clip" / f"{architecture}.pt".replace("336", "336px")
        if downloaded_by_coop.is_file() and _sha256(downloaded_by_coop) in OPENAI_FILES:
            return _from_file(downloaded_by_coop)
        return _Source(architecture, "openai", quick_gelu=True)
    if path.is_dir():
        return _Source(f"local-dir:{path}", quick_gelu=_is_named_openai(path))
    if path.is_file():
        return _from_file(path)

    architecture, *rest = re.split("[:/]", name, maxsplit=1)
    if architecture not in open_clip.list_models():
        if path.suffix or len(path.parts) > 2 or name.startswith((".", "/", "~", "local-dir:")):
            raise UserError(f"backbone {str(path)!r} does not exist; {_HOW_TO_SUPPLY}")
        known = [re.sub(r"(?<=-[BL])-", "/", model) for model in OPENAI_FILES.values()]  # as in ViT-B/16
        known += [":".join(pair) for pair in open_clip.list_pretrained()]
        raise unknown("backbone", name, known, f"use ViT-B/16, ARCHITECTURE:TAG or hf-hub:…, or {_HOW_TO_SUPPLY}")
    tag = "".join(rest)
    if Path(tag).expanduser().is_file():
        return _from_file(Path(tag).expanduser(), architecture)
    if not (record := open_clip.get_pretrained_cfg(architecture, tag)):
        tags = open_clip.list_pretrained_tags_by_model(architecture)
        raise UserError(f"backbone {name!r} names no weights; write {architecture}:X, where X is a file or in {tags}")
    return _Source(architecture, tag, quick_gelu=record.get("quick_gelu", False))


def _openai_architecture(name: str) -> str | None:
    spelled = name.replace("/", "-").replace("@336px", "-336")
    return spelled if spelled in OPENAI_FILES.values() else None


def _from_file(path: Path, architecture: str | None = None) -> _Source:
    if published := OPENAI_FILES.get(_sha256(path)):
        weights = torch.jit.load(path, map_location="cpu").state_dict()
    else:
        weights = _read_plain_tensors(path)
    marked = [weights.pop(key) for key in _OPENAI_SIZE_KEYS if key in weights]
    is_in_repository = (path.parent / _CONFIG_FILE).is_file()
    is_openai = bool(published or marked) or _is_named_openai(path.parent if is_in_repository else path)
    if architecture := published or architecture:
        return _Source(architecture, weights=weights, quick_gelu=is_openai)
    if is_in_repository:
        return _Source(f"local-dir:{path.parent}", weights=weights, quick_gelu=is_openai)

    architecture = _architecture_of(weights, path)
    if not is_openai:
        is_openai = _could_be_openai(weights)
        log.warning(
            f"{path} does not say which activation it was trained with, so "
            f"{'QuickGELU' if is_openai else 'GELU'} is assumed; to choose, name it as "
            f"{architecture}:{path} or {architecture}-quickgelu:{path}"
        )
    return _Source(architecture, weights=weights, quick_gelu=is_openai)


def _is_named_openai(path: Path) -> bool:
    """True if OpenAI is in the path's name, or in the repository's name for a snapshot in a hub's cache."""
    path = path.resolve() if path.is_dir() else path
    return bool(_OPENAI_IN_NAME.search((path.parents[1] if path.parent.name == "snapshots" else path).name))


def _read_plain_tensors(path: Path) -> Tensors:
    try:
        return load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is neither a whole file of plain tensors nor one of OpenAI's published files (other "
            "TorchScript and pickles can run code); download it again, or save its weights as safetensors"
        ) from error


def _architecture_of(weights: Tensors, path: Path) -> str:
    """Find the architecture by tensor shapes. Only OpenAI's are tried: others may differ in head count alone."""
    shapes = {key: tensor.shape for key, tensor in weights.items()}
    for architecture in OPENAI_FILES.values():
        with torch.device("meta"):
            model = open_clip.CLIP(**open_clip.get_model_config(architecture))
        if shapes == {key: tensor.shape for key, tensor in model.state_dict().items()}:
            return architecture
    raise UserError(
        f"cannot tell which architecture {path} holds; name it as ARCHITECTURE:{path}, "
        f"or put its {_CONFIG_FILE} beside it"
    )


def _could_be_openai(weights: Tensors) -> bool:
    """OpenAI published half-precision matrices and a logit scale of 100."""
    projection = weights["text_projection"].float()
    scale = weights["logit_scale"].float().exp().item()
    return torch.equal(projection, projection.half().float()) and math.isclose(scale, 100, rel_tol=0.01)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence open_clip and the hub.

    open_clip warns of random weights that we replace at once, and logs each failure that it also raises.
    """
    loggers = [logging.getLogger(name) for name in ("open_clip", "huggingface_hub")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(action="ignore"):
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
