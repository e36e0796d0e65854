"""A few copies of a trainer serve all clients: each loads its own tensors into one when its turn comes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.cohorts import Routine, alone, through_tower
from fed.clip.text import Prompt
from fed.federation.server import FedAvg
from fed.federation.trainer import Classes, Trainer
from fed.utils.progress import progress
from fed.utils.seeding import seeded_torch
from fed.utils.tensor_files import Tensors

_FEATURES_AT_ONCE = 4096
_PATCHES_AT_ONCE = 128  # images
_TYPICAL_CONTEXT = 4  # tokens; the exact number matters little beside the class names' tokens
_BYTES_OF_A_SCORE = 32  # with its gradient and what the loss keeps
_BYTES_OF_A_MATCH = 160  # for one patch and one class


def seeded_trainer(
    kind: type[Trainer], clip: Backbone, options: CfgNode, classnames: tuple[str, ...], seed: int
) -> Trainer:
    """A new trainer on the backbone's device, whose first weights follow from the seed."""
    with seeded_torch(seed, "initialisation"):
        return kind(clip, options, classnames).to(clip.device)


class TrainerPool:
    """A trainer as the engine drives it. It lends itself to one client, and builds copies for others meanwhile.

    Args:
        mode: centralised, local or federated, which decides the tensors that are shared.
        chunk: images in one pass; 0 goes by the memory budget.
    """

    def __init__(self, trainer: Trainer, mode: str, chunk: int = 0) -> None:
        self.trainer, self._mode, self._chunk = trainer, mode, chunk
        self._idle = [self]
        self.parameters: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in trainer.named_parameters() if parameter.requires_grad
        }
        everything = list(trainer.state_dict())
        if absent := set(trainer.personal) - {name.split(".")[0] for name in everything}:
            raise ValueError(f"{type(trainer).__name__}.personal names {sorted(absent)}, which it does not have")
        self._shared = {
            "centralised": everything,
            "local": [],
            "federated": [name for name in self.parameters if name.split(".")[0] not in trainer.personal],
        }[mode]
        self._personal = [name for name in everything if name not in self._shared]
        self.has_personal_parameters = any(name in self.parameters for name in self._personal)
        self.initial_shared, self.initial_personal = self.shared(), self.personal()

    @property
    def initial_state(self) -> Tensors:
        return self.initial_shared | self.initial_personal

    def models_differ(self, personal_states: Iterable[Tensors]) -> bool:
        """Whether clients with these personal tensors have different models, so that no mean stands for them all."""
        return self.has_personal_parameters

    def shared(self) -> Tensors:
        return self._copy(self._shared)

    def personal(self) -> Tensors:
        return self._copy(self._personal)

    def load(self, state: Tensors) -> None:
        self.trainer.load_state_dict(state)

    @contextmanager
    def lent(self, seed: int) -> Iterator["TrainerPool"]:
        """This trainer for the length of the block, or a copy if another client is using it."""
        model = self._idle.pop() if self._idle else self._built_anew(seed)
        try:
            yield model
        finally:
            self._idle.insert(len(self._idle) if model is self else 0, model)

    @torch.no_grad()
    def cohort_size(self, classes: Classes) -> int:
        """How many clients with these classes can share a call of the text tower."""
        if not self.trainer.can_share_text_calls():
            return 1
        room = self.trainer.clip.text.contexts_at_once(self.trainer.differentiated_prompt(classes))
        return min(room, self._chunk or room)

    def backward(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """`differentiating`, for a client that is in no cohort."""
        return alone(self.trainer.clip.text, self.differentiating(classes, batch, labels))

    def differentiating(self, classes: Classes, batch: Batch, labels: Tensor) -> Routine[Tensor]:
        """The batch's mean loss. Its gradient is added up chunk by chunk, so memory does not grow with the batch."""
        self.trainer.train()
        self.trainer.observe(batch)

        def add_up(class_features: Tensor | None) -> Tensor:
            size, losses = self._chunk_size(classes), []
            with self._with_class_features(class_features):
                for first in range(0, len(batch), size):
                    rows = slice(first, first + size)
                    loss = self.trainer.loss(classes, batch[rows], labels[rows]).sum() / len(batch)
                    loss.backward()
                    losses.append(loss.detach())
            return torch.stack(losses).sum()

        if not self.trainer.can_share_text_calls():
            return add_up(None)
        return (yield from through_tower(self.trainer.differentiated_prompt(classes), add_up))

    def server(self, by_size: bool, seed: int) -> FedAvg:
        shared = self.initial_shared
        return self.trainer.make_server(shared, by_size, seed) if self._mode == "federated" else FedAvg(shared, by_size)

    def logits(self, state: Tensors, classes: Classes, batch: Batch, whole: Batch | None = None) -> Tensor:
        """[N, C], from the model with this `state`. `whole` is the test set, if the batch is only a part of it."""
        return self.trainer.clip.budget.retrying(partial(self._logits, state, classes, batch, whole or batch))

    @torch.no_grad()
    def _logits(self, state: Tensors, classes: Classes, batch: Batch, whole: Batch) -> Tensor:
        self.load(state)
        trainer, size = self.trainer.eval(), self._chunk_size(classes)
        trainer.observe(whole)
        firsts = progress("Scoring", "chunk", range(0, len(batch), size), delay=2)
        with self._with_class_features(
            trainer.learned_class_features(classes) if trainer.can_share_text_calls() else None
        ):
            return torch.cat([trainer.logits(classes, batch[first : first + size]) for first in firsts])

    @torch.no_grad()
    def prompt(self, state: Tensors, classes: Classes) -> Prompt | None:
        """The prompt of the model with this `state`, if the trainer has one."""
        self.load(state)
        self.trainer.eval()
        prompt = self.trainer.prompt(classes)
        return prompt and prompt.with_context(prompt.context.detach().clone())

    @torch.no_grad()
    def contexts(self, state: Tensors, classes: Classes) -> Tensors:
        """The learned contexts by name, each [M, D]. Where each class has its own, only the first class's is given."""
        self.load(state)
        found = self.trainer.eval().tokens_to_inspect(classes)
        return {
            name if tokens.ndim == 2 else f"{name}[0]": tokens.view(-1, *tokens.shape[-2:])[0]
            for name, tokens in found.items()
            if tokens.ndim > 1 and tokens.shape[-1] == self.trainer.clip.text.width
        }

    @contextmanager
    def _with_class_features(self, class_features: Tensor | None) -> Iterator[None]:
        self.trainer.precomputed_class_features = class_features
        try:
            yield
        finally:
            self.trainer.precomputed_class_features = None

    def _built_anew(self, seed: int) -> "TrainerPool":
        like = self.trainer
        trainer = seeded_trainer(type(like), like.clip, like.options, like.classnames, seed)
        return TrainerPool(trainer, self._mode, self._chunk)

    def _chunk_size(self, classes: Classes) -> int:
        trainer, clip = self.trainer, self.trainer.clip
        if self._chunk:
            return clip.budget.shrunk(self._chunk)
        sizes = [clip.budget.count(_BYTES_OF_A_SCORE * len(classes.names), _FEATURES_AT_ONCE)]
        if "pixels" in trainer.needs:
            sizes.append(clip.image.images_at_once(with_gradient=trainer.training))
        if "patches" in trainer.needs:
            matches = clip.image.patch_shape[0] * len(classes.names)
            sizes.append(clip.budget.count(_BYTES_OF_A_MATCH * matches, _PATCHES_AT_ONCE))
        if trainer.prompts_per_image:
            typical = Prompt(torch.empty(_TYPICAL_CONTEXT, 0), tuple(f"{name}." for name in classes.names))
            sizes.append(clip.text.contexts_at_once(typical))
        return min(sizes)

    def _copy(self, names: Iterable[str]) -> Tensors:
        state = self.trainer.state_dict()
        return {name: state[name].clone() for name in names}
