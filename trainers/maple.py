"""MaPLe (Khattak et al. 2023, "MaPLe: Multi-modal Prompt Learning")."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, FederatedBaseline, class_texts, learned_and_frozen_words, random_tokens

__all__ = ["FedMaPLe", "MaPLe"]


@TRAINER_REGISTRY.register()
class MaPLe(ContextTrainer):
    """Prompts in the first blocks of both towers. The visual ones are linear maps of the text ones.

    It needs one of open_clip's own ViTs. Its gradients pass through the image tower, so it cannot use the feature
    cache.
    """

    mode = "centralised"
    needs = ("pixels",)
    defaults = {
        "N_CTX": Option(2, at_least=1, at_most=1000, help="prompt tokens in each block"),
        "CTX_INIT": Option(
            "a photo of a",
            yields_to="N_CTX",
            help="the context starts as the first `N_CTX` tokens of these words, and the rest stay frozen. If there "
            "are too few, the context is random",
        ),
        "PROMPT_DEPTH": Option(
            9,
            at_least=1,
            help="blocks that take prompts. It is cut to the depth of the shallower tower, with a note under the table",
        ),
    }

    def build(self) -> None:
        text, image_widths, length = self.clip.text, self.clip.image.block_widths, self.options.N_CTX
        depth = min(self.options.PROMPT_DEPTH, text.depth, len(image_widths))
        if depth < self.options.PROMPT_DEPTH:
            self.notes.append(f"prompts are {depth} blocks deep, which is all that this backbone has.")

        self.ctx, frozen_words = learned_and_frozen_words(self.clip, length, self.options.CTX_INIT)
        self.register_buffer("frozen_words", frozen_words, persistent=False)
        self.deep = nn.Parameter(random_tokens(depth - 1, length, text.width))
        # One map for each block, from text to visual prompts. All but the first start as copies of one layer.
        first, later = (nn.Linear(text.width, image_widths[0]) for _ in range(2))
        self.couplings = nn.ModuleList([first, *(deepcopy(later) for _ in self.deep)])

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        text_prompts = [self.ctx, *self.deep]
        visual_prompts = [couple(prompt) for couple, prompt in zip(self.couplings, text_prompts, strict=True)]
        features = self.clip.image.encode(batch.pixels, torch.stack(visual_prompts))
        context = torch.cat([self.ctx, self.get_buffer("frozen_words")])
        return self.clip.logits(features, Prompt(context, class_texts(classes), deep=self.deep))


@TRAINER_REGISTRY.register()
class FedMaPLe(FederatedBaseline, MaPLe):
    """MaPLe; the server averages all its prompts and maps.

    FedTPG's release does not include it, so this is the plain method under FedTPG's setting.
    """

    defaults = {}  # gives it MaPLe's keys under its own name, TRAINER.FEDMAPLE
