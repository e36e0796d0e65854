"""FedCSAP (Prasad et al., "Federated Cross-Modal Style-Aware Prompt Generation").

The paper gives the structure and no sizes. The options' help gives the reason for each default.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, UserError

from .fedtpg import FedTPG

__all__ = ["FedCSAP"]


@TRAINER_REGISTRY.register()
class FedCSAP(FedTPG):
    """FedTPG's context, plus visual tokens made from each image's multi-scale content and the client's style."""

    style: Tensor  # [E]: the running mean of the features of this client's training images
    images_seen: Tensor  # how many images that mean covers
    defaults = {
        "VISUAL_TOKENS": Option(
            True, help="add each image's visual tokens to the context. Without them the model is FedTPG's"
        ),
        "BLOCKS": Option(
            4,
            at_least=1,
            at_most=1000,
            help="how many vision blocks give the content. They are evenly spaced up to the last (3, 6, 9 and 12 of "
            "ViT-B/16; a ResNet's four stages), and all are used if there are fewer",
        ),
        "BLOCK_NORM": Option(
            True, help="apply a LayerNorm without parameters to each block's mean, since their scales differ widely"
        ),
        "BLOCK_MERGE": Option("join", choices=("join", "mean"), help="concatenate the blocks' means, or average them"),
        "STYLE": Option(
            "batch",
            choices=("batch", "transductive", "image", "none"),
            help="the style: the training batches' mean feature (batch), the same but the test set's mean at test "
            "time (transductive), or each image's own feature (image). Features have unit length",
        ),
        "STAGES": Option(2, at_least=0, at_most=100, help="stages of the injection block, as in APPLeNet"),
        "REDUCTION": Option(
            16, at_least=1, help="how many times narrower the hidden layer of each stage is, as in APPLeNet"
        ),
        "ZERO_HEADS": Option(True, help="start the heads at zero, so that training starts from FedTPG"),
        "LAMBDA": Option(0.1, at_least=0, help="the weight of the CRP penalty"),
        "UNIT_TOKENS": Option(True, help="CRP takes the tokens at unit length, so that shrinking them earns nothing"),
    }

    def build(self) -> None:
        super().build()
        options = self.options
        if not options.VISUAL_TOKENS:
            return
        self.needs, self.prompts_per_image = ("features", "blocks"), True
        depth = len(self.clip.image.block_widths)
        count = min(options.BLOCKS, depth)
        # Evenly spaced blocks, ending with the last.
        self._blocks = [depth * (number + 1) // count - 1 for number in range(count)]
        if options.STYLE == "transductive":
            self.notes.append("transductive; its style is the mean over each unlabelled test set.")

        self.register_buffer("style", torch.zeros(self.clip.feature_width))  # a buffer, so it is never uploaded
        self.register_buffer("images_seen", torch.zeros(()))
        widths = [self.clip.image.block_widths[block] for block in self._blocks]
        width = sum(widths) if options.BLOCK_MERGE == "join" else self._common_width(widths)
        width += 0 if options.STYLE == "none" else self.clip.feature_width
        self.injection = nn.ModuleList(_channel_attention(width, options.REDUCTION) for _ in range(options.STAGES))
        self.heads = nn.Linear(width, options.N_CTX * self.clip.text.width)  # the M heads h_m as one layer
        if options.ZERO_HEADS:  # so that training starts from FedTPG
            nn.init.zeros_(self.heads.weight)
            nn.init.zeros_(self.heads.bias)

    def observe(self, batch: Batch) -> None:
        """Set the style μ that this batch's chunks will use.

        In training it is the batch's mean feature. At test time it is the running mean from training, so that no
        prediction depends on its batch, unless STYLE is transductive.
        """
        if not self.options.VISUAL_TOKENS:
            return
        if self.training:
            self.batch_style = batch.features.mean(0)
            self.images_seen += len(batch)
            self.style += (self.batch_style - self.style) * len(batch) / self.images_seen
        else:
            self.batch_style = batch.features.mean(0) if self.options.STYLE == "transductive" else self.style

    def prompt(self, classes: Classes) -> Prompt | None:
        return None if self.options.VISUAL_TOKENS else self.text_prompt(classes)

    @classmethod
    def offers_prompt(cls, options: CfgNode) -> bool:
        return not options.VISUAL_TOKENS

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return self._logits(batch, self._image_prompts(classes, batch))

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        prompts = self._image_prompts(classes, batch)
        cross_entropy = F.cross_entropy(self._logits(batch, prompts), labels, reduction="none")
        penalty = redundancy(prompts.context, self.options.UNIT_TOKENS)
        self.log("CRP", penalty)
        return cross_entropy + self.options.LAMBDA * penalty

    def make_global(self) -> None:
        """The global model has seen no client's images, so it takes each image's own feature as the style."""

    def _logits(self, batch: Batch, prompts: Prompt) -> Tensor:
        return self.clip.logits(batch.features[:, None], prompts)[:, 0]

    def _image_prompts(self, classes: Classes, batch: Batch) -> Prompt:
        """A context for each image, [N, M, D]: the text context plus the image's visual tokens (c′ = c + v)."""
        prompt = self.text_prompt(classes)
        if not self.options.VISUAL_TOKENS:
            return prompt
        fused = self._content_and_style(batch)
        for attention in self.injection:
            fused = fused * attention(fused) + fused
        visual_tokens = self.heads(fused).view(-1, *prompt.context.shape)
        return prompt.with_context(prompt.context + visual_tokens)

    def _content_and_style(self, batch: Batch) -> Tensor:
        """Each image's block means and its style, concatenated: [N, width], the paper's F(x)."""
        options = self.options
        means = batch.blocks.split(list(self.clip.image.block_widths), dim=1)
        parts = [means[block] for block in self._blocks]
        if options.BLOCK_NORM:  # the blocks' scales differ widely
            parts = [F.layer_norm(part, part.shape[1:]) for part in parts]
        if options.BLOCK_MERGE == "mean":
            parts = [torch.stack(parts).mean(0)]
        if options.STYLE != "none":
            parts.append(self._style_of(batch))
        return torch.cat(parts, dim=1)

    def _style_of(self, batch: Batch) -> Tensor:
        """Each image's style μ, [N, E]."""
        if self.options.STYLE == "transductive":
            return self.batch_style.expand(len(batch), -1)
        if self.options.STYLE == "image":
            return batch.features
        return torch.where(self.images_seen > 0, self.batch_style, batch.features)  # the global model has seen none

    def _common_width(self, widths: list[int]) -> int:
        if len(set(widths)) > 1:
            raise UserError(f"this backbone's stages differ in width; set {self.config_node()}.BLOCK_MERGE to join")
        return widths[0]


def _channel_attention(width: int, reduction: int) -> nn.Module:
    """One stage of the injection block (the paper's A_q), which gives each channel a weight between 0 and 1."""
    hidden = max(1, width // reduction)
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, width, bias=False), nn.Sigmoid()
    )


def redundancy(context: Tensor, unit: bool) -> Tensor:
    """The CRP penalty of each context, [..., M, D] → [...]: the summed absolute similarity of different tokens.

    If `unit`, the tokens are normalised first, so that shrinking them does not lower the penalty.
    """
    tokens = F.normalize(context, dim=-1) if unit else context
    return 2 * (tokens @ tokens.mT).triu(1).abs().sum((-2, -1))
