"""The frozen CLIP that all clients share."""

import hashlib
from functools import cached_property
from typing import Any

import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor

from fed.clip.devices import is_out_of_memory
from fed.clip.image import ImageEncoder
from fed.clip.memory import MemoryBudget
from fed.clip.precision import PRECISIONS, precision_on
from fed.clip.text import Prompt, TextEncoder
from fed.clip.weights import load_as_first_released, load_model, no_room_error
from fed.utils.errors import UserError
from fed.utils.hashing import digest

_TRIAL_TEMPLATE, _TRIAL_NAMES = "a photo of a {}.", ("dog", "maple tree")
_TOLERANCES = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.2}  # distances between unit features; open_clip's side may use TF32


class Backbone:
    """A frozen CLIP, with its text encoder as `text` and its image encoder as `image`.

    It also has CLIP's `logit_scale`, and its `device`. It is not a torch module, so a trainer that holds it never
    saves, uploads or trains CLIP's weights.

    Args:
        model: an open_clip model.
        tokenizer: that model's tokenizer.
        device: where the model runs.
        precision: "fp32", "bf16" or "fp16", for the matrix products inside the towers.
        memory_gb: the memory that one pass may take; 0 chooses it by device.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device | str = "cpu",
        *,
        precision: str = "fp32",
        memory_gb: float = 0,
    ) -> None:
        self.device = torch.device(device)
        self.precision, self.budget = precision, MemoryBudget(self.device, memory_gb)
        self.model = model.eval().requires_grad_(False).to(self.device)
        self.preprocessing = dict(model.visual.preprocess_cfg)
        self.preprocess = image_transform_v2(PreprocessCfg(**self.preprocessing), is_train=False)
        self.text = TextEncoder(self.model, tokenizer, PRECISIONS[precision], self.budget)
        self.image = ImageEncoder(self.model, PRECISIONS[precision], self.budget)
        self.logit_scale: Tensor = self.model.logit_scale.exp()

    def logits(self, features: Tensor, prompt: Prompt) -> Tensor:
        """Scaled cosine similarities between images and the prompt's classes.

        Args:
            features: image features of unit length, [N, E], or [B, N, E] for a prompt with B contexts.
            prompt: for C classes.

        Returns:
            [N, C], or [B, N, C].
        """
        return self.logit_scale * features @ self.text.encode(prompt).mT

    @cached_property
    def feature_width(self) -> int:
        """E, the length of an image or text feature."""
        return self.text.frozen("{}", ("a",)).shape[-1]

    @cached_property
    def identity(self) -> str:
        """A hash of the weights with their types, the model's structure and the preprocessing."""
        weights = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            weights.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        # Settings that affect the output but have no weights. A module's repr would change between releases.
        structure = sorted(
            (name, fact, str(value))
            for name, module in self.model.named_modules()
            for fact, value in vars(module).items()
            if fact in ("num_heads", "eps", "pool_type", "final_ln_after_pool", "approximate")
        )
        return digest(weights.hexdigest(), structure, self.activation, self.preprocessing)

    @property
    def activation(self) -> list[str]:
        """Which of GELU and QuickGELU the model uses."""
        return sorted({type(module).__name__ for module in self.model.modules()} & {"GELU", "QuickGELU"})

    @torch.no_grad()
    def check_against_open_clip(self) -> None:
        """Refuse a backbone on which our encoders do not give open_clip's own features."""
        texts = self.text.tokenizer([_TRIAL_TEMPLATE.format(name) for name in _TRIAL_NAMES]).to(self.device)
        pixels = self.preprocess(Image.radial_gradient("L").convert("RGB"))[None].to(self.device)
        pairs = {
            "text": (self.text.frozen(_TRIAL_TEMPLATE, _TRIAL_NAMES), self.model.encode_text(texts, normalize=True)),
            "image": (self.image.encode(pixels), self.model.encode_image(pixels, normalize=True)),
        }
        for tower, (ours, theirs) in pairs.items():
            if not (ours - theirs).norm(dim=-1).max() < _TOLERANCES[self.precision]:
                raise UserError(
                    f"fedprompt's {tower} features differ from open_clip's own for this backbone, so its scores would "
                    f"be wrong; use {'another backbone' if self.precision == 'fp32' else 'MODEL.PRECISION fp32'}"
                )


def load_backbone(
    name: str,
    device: torch.device | str = "cpu",
    precision: str = "auto",
    memory_gb: float = 0,
    as_first_released: bool = False,
) -> Backbone:
    """Load the backbone that a value of MODEL.BACKBONE.NAME names onto this device, and check it."""
    device = torch.device(device)
    model, tokenizer = load_as_first_released(name) if as_first_released else load_model(name)
    try:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # seeds, and a wrapped trainer of Dassl's, go by the current device
        clip = Backbone(model, tokenizer, device, precision=precision_on(device, precision), memory_gb=memory_gb)
        clip.check_against_open_clip()  # which also makes the copies of the weights that the towers use
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise no_room_error(name, device) from error
    return clip
