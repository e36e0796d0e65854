import hashlib
import json
import shutil

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from fed import UserError
from fed.clip import weights as weights_module
from fed.clip.backbone import load_backbone
from support import TINY, tiny_model, write_backbone


def is_quick(clip):
    return "QuickGELU" in {type(module).__name__ for module in clip.model.modules()}


def has_tiny_weights(clip):
    loaded = clip.model.state_dict()
    return all(torch.equal(tensor, loaded[key].cpu()) for key, tensor in tiny_model().state_dict().items())


@pytest.fixture
def shortcuts():
    """None: every model here is really loaded."""


@pytest.fixture
def hub(monkeypatch, backbone):
    """ViT-B-16 is the tiny model, and every download gives its files."""
    factory = open_clip.factory
    weights = str(backbone / "open_clip_model.safetensors")
    monkeypatch.setitem(factory._MODEL_CONFIGS, "ViT-B-16", TINY)  # noqa: SLF001
    monkeypatch.setitem(factory._MODEL_CONFIGS, "ViT-B-16-quickgelu", TINY | {"quick_gelu": True})  # noqa: SLF001
    monkeypatch.setattr(weights_module, "OPENAI_FILES", {"no such hash": "ViT-B-16"})
    monkeypatch.setattr(factory, "download_pretrained", lambda *_, **__: weights)
    monkeypatch.setattr(factory, "download_pretrained_from_hf", lambda *_, **__: weights)
    monkeypatch.setattr(factory, "_get_hf_config", lambda *_, **__: json.loads(json.dumps({"model_cfg": TINY})))


@pytest.fixture
def torchscript(tmp_path):
    """A file like OpenAI's: TorchScript, with three sizes stored among its weights."""
    root = torch.nn.Module()
    sizes = {key: torch.tensor(1) for key in ("input_resolution", "context_length", "vocab_size")}
    for key, tensor in (tiny_model().state_dict() | sizes).items():
        *parents, leaf = key.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, tensor)
    torch.jit.script(root).save(str(tmp_path / "ViT-B-16.pt"))
    return tmp_path / "ViT-B-16.pt"


@pytest.mark.parametrize(
    ("name", "quick"),
    [
        ("ViT-B/16", True),
        ("ViT-B-16", True),
        ("ViT-B-16:openai", True),
        ("ViT-B-16/openai", True),
        ("ViT-B-16-quickgelu:openai", True),
        ("hf-hub:timm/vit_base_patch16_clip_224.openai", True),
        ("ViT-B-16:dfn2b", True),
        ("ViT-B-16:laion2b_s34b_b88k", False),
        ("hf-hub:laion/CLIP-ViT-B-16-laion2B-s34B-b88K", False),
    ],
)
def test_named_weights_get_the_activation_they_were_trained_with(hub, name, quick):
    clip = load_backbone(name)
    assert is_quick(clip) == quick
    assert has_tiny_weights(clip)


@pytest.mark.parametrize("form", ["{}", "local-dir:{}", "{}/open_clip_model.safetensors"])
def test_a_local_folder_brings_its_own_preprocessing(tmp_path, form):
    folder = write_backbone(tmp_path / "my model", preprocess_cfg={"mean": [0.1, 0.2, 0.3]})
    clip = load_backbone(form.format(folder))
    assert has_tiny_weights(clip)
    assert not is_quick(clip)
    assert list(clip.preprocessing["mean"]) == [0.1, 0.2, 0.3]


def test_a_downloaded_copy_of_openais_folder_gets_quickgelu(tmp_path):
    assert is_quick(load_backbone(str(write_backbone(tmp_path / "vit_base_patch16_clip_224.openai"))))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_only_a_backbones_own_name_marks_it_as_openais(tmp_path):
    snapshot = write_backbone(tmp_path / "models--timm--vit_base_patch16_clip_224.openai/snapshots/1f2e")
    other = write_backbone(tmp_path / "laion_vs_openai/laion")
    for inside in ("", "open_clip_model.safetensors"):
        assert is_quick(load_backbone(str(snapshot / inside)))
        assert not is_quick(load_backbone(str(other / inside)))


def test_torchscript_is_run_only_if_openai_published_it(hub, torchscript, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("unknown TorchScript was loaded"))
        with pytest.raises(UserError, match="OpenAI's published files"):
            load_backbone(str(torchscript))

    weights_module.OPENAI_FILES[hashlib.sha256(torchscript.read_bytes()).hexdigest()] = "ViT-B-16"
    clip = load_backbone(str(torchscript))
    assert is_quick(clip)
    assert has_tiny_weights(clip)

    # CoOp's own download serves the default name.
    (tmp_path / "home/.cache/clip").mkdir(parents=True)
    shutil.move(torchscript, tmp_path / "home/.cache/clip")
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: pytest.fail("downloaded"))
    assert has_tiny_weights(load_backbone("ViT-B/16"))


def test_a_bare_file_is_known_by_its_shapes_and_its_activation_can_be_named(hub, tmp_path):
    weights = tiny_model().state_dict()
    torch.save(weights, tmp_path / "mine.pt")
    assert has_tiny_weights(load_backbone(str(tmp_path / "mine.pt")))
    assert not is_quick(load_backbone(str(tmp_path / "mine.pt")))
    assert is_quick(load_backbone(f"ViT-B-16-quickgelu:{tmp_path / 'mine.pt'}"))

    as_published = {key: tensor.half().float() for key, tensor in weights.items()}
    save_file(as_published | {"logit_scale": torch.tensor(4.6052)}, tmp_path / "converted.safetensors")
    assert is_quick(load_backbone(str(tmp_path / "converted.safetensors")))


def test_weights_that_cannot_be_had_are_never_replaced_by_random_ones(tmp_path, backbone, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", offline)
    shutil.copytree(backbone, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(backbone, tmp_path / "cut")
    (tmp_path / "cut/open_clip_model.safetensors").write_bytes(b"\0" * 100)
    for name in ("ViT-B/16", tmp_path / "empty", tmp_path / "cut", tmp_path / "absent.pt", "no/such/folder"):
        with pytest.raises(UserError, match=r"set MODEL\.BACKBONE\.NAME to a local"):
            load_backbone(str(name))
    with pytest.raises(UserError, match="names no weights"):
        load_backbone("ViT-H-14")
    with pytest.raises(UserError, match=r"did you mean ViT-B/16\?"):
        load_backbone("vit-b16")
