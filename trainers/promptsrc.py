"""PromptSRC (Khattak et al. 2023, "Self-regulating Prompts: Foundational Model Adaptation without Forgetting")."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, Trainer
from fed.trainers.common import FederatedBaseline, class_texts, learned_and_frozen_words, random_tokens

__all__ = ["FedPromptSRC", "PromptSRC"]

_LOG_OF_ZERO = -1e30  # finite, since a server refuses infinities


@TRAINER_REGISTRY.register()
class PromptSRC(Trainer):
    """Independent deep prompts in both towers, held near frozen CLIP, and averaged over the epochs.

    Its frozen text features are the mean of unit features, where its authors' code takes the mean first. On ViT-B/32
    the two had a cosine above 0.9999 for each of three classes. Unless `PROMPT_DEPTH_VISION` is 0, the image tower runs
    at every step.
    """

    mode = "centralised"
    needs: tuple[str, ...] = ("pixels", "features")
    uses_learned_class_features = True
    frozen_words: Tensor
    log_total: Tensor  # the logarithm of the summed weights of the epochs so far
    defaults = {
        "N_CTX_TEXT": Option(4, at_least=1, at_most=1000, help="prompt tokens in each block of the text tower"),
        "N_CTX_VISION": Option(4, at_least=1, at_most=1000, help="prompt tokens in each block of the image tower"),
        "CTX_INIT": Option("a photo of a", yields_to="N_CTX_TEXT", help="as `TRAINER.MAPLE.CTX_INIT`"),
        "PROMPT_DEPTH_TEXT": Option(9, at_least=1, help="text blocks that take prompts, or all if there are fewer"),
        "PROMPT_DEPTH_VISION": Option(
            9, at_least=0, help="likewise for the image tower. With 0, training can use the feature cache alone"
        ),
        "TEXT_LOSS_WEIGHT": Option(25.0, at_least=0, help="the weight of the L1 distance to frozen text features"),
        "IMAGE_LOSS_WEIGHT": Option(10.0, at_least=0, help="the weight of the L1 distance to frozen image features"),
        "TEMPLATES": Option(
            "openai60",
            lists_templates=True,
            help="the [list](baselines.md#lists-of-templates) that gives the frozen text features",
        ),
        "GPA_MEAN": Option(
            -1.0,
            at_least=0,
            at_most=1_000_000,
            help="the epoch or round that weighs most in the final average; -1 is three quarters of their number",
        ),
        "GPA_STD": Option(
            -1.0,
            at_least=0.01,
            at_most=1_000_000,
            help="the standard deviation of those Gaussian weights; -1 is a twentieth of that number",
        ),
    }

    def build(self) -> None:
        options, text, image_widths = self.options, self.clip.text, self.clip.image.block_widths
        asked = options.PROMPT_DEPTH_TEXT, options.PROMPT_DEPTH_VISION
        text_depth, image_depth = min(asked[0], text.depth), min(asked[1], len(image_widths))
        if (text_depth, image_depth) != asked:
            self.notes.append(f"prompts are {text_depth} text and {image_depth} image blocks deep on this backbone.")
        if not image_depth:
            self.needs = ("features",)

        self.ctx, frozen_words = learned_and_frozen_words(self.clip, options.N_CTX_TEXT, options.CTX_INIT)
        self.register_buffer("frozen_words", frozen_words, persistent=False)
        self.deep = nn.Parameter(random_tokens(text_depth - 1, options.N_CTX_TEXT, text.width))
        self.visual = nn.Parameter(random_tokens(image_depth, options.N_CTX_VISION, image_widths[0]))
        for name, prompts in self.named_parameters():
            self.register_buffer(f"mean_{name}", torch.zeros_like(prompts))
        self.register_buffer("log_total", torch.tensor(_LOG_OF_ZERO))

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        return Prompt(torch.cat([self.ctx, self.frozen_words]), class_texts(classes), deep=self.deep)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return self.clip.logit_scale * self._image_features(batch) @ self.learned_class_features(classes).T

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        options, images, texts = self.options, self._image_features(batch), self.learned_class_features(classes)
        frozen_images, frozen_texts = batch.features, self.clip.text.frozen(options.TEMPLATES, classes.names)
        prompted = (self.clip.logit_scale * images @ texts.T).log_softmax(1)
        frozen = (self.clip.logit_scale * frozen_images @ frozen_texts.T).log_softmax(1)
        return (
            F.nll_loss(prompted, labels, reduction="none")
            + options.TEXT_LOSS_WEIGHT * (texts - frozen_texts).abs().mean()
            + options.IMAGE_LOSS_WEIGHT * (images - frozen_images).abs().mean(1)
            # A mean over the classes, as in the reference code, where the divergence itself is their sum.
            + F.kl_div(prompted, frozen, reduction="none", log_target=True).mean(1)
        )

    def end_round(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        """Gaussian prompt aggregation: keep a weighted mean of the prompts, and end the training with it."""
        centre = self.options.GPA_MEAN if self.options.GPA_MEAN >= 0 else 0.75 * self.rounds
        width = self.options.GPA_STD if self.options.GPA_STD > 0 else 0.05 * self.rounds
        # In logarithms, since the weight of a round far from the centre underflows.
        log_weight = torch.full_like(self.log_total, -(((self.round - centre) / width) ** 2) / 2)
        share = (log_weight - self.log_total).sigmoid()
        self.log_total.copy_(self.log_total.logaddexp(log_weight))
        for name, prompts in self.named_parameters():
            mean = self.get_buffer(f"mean_{name}").lerp_(prompts, share)
            if self.round == self.rounds:
                prompts.copy_(mean)

    def make_global(self) -> None:
        """The server's prompts. A client's running means play no part in its predictions."""

    def _image_features(self, batch: Batch) -> Tensor:
        return self.clip.image.encode(batch.pixels, self.visual) if len(self.visual) else batch.features


@TRAINER_REGISTRY.register()
class FedPromptSRC(FederatedBaseline, PromptSRC):
    """PromptSRC, averaged by the server. In the last round, each client uploads its mean over the rounds.

    If all clients are in every round, the result is the Gaussian mean of the server's prompts. Its authors have no
    federated form, so this is the plain method under FedTPG's setting.
    """

    defaults = {}  # gives it PromptSRC's keys under its own name, TRAINER.FEDPROMPTSRC
