"""Builds an unmodified Dassl trainer on one client's images, and lets the round loop load, train and score it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from itertools import chain
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum
from dassl.engine import TRAINER_REGISTRY
from dassl.utils import set_random_seed
from PIL import Image
from torch import Tensor, nn
from yacs.config import CfgNode

from fed.data.images import Picture
from fed.data.streams import Example
from fed.utils.errors import UserError
from fed.utils.files import cache_root, write_bytes
from fed.utils.tensor_files import Tensors

_NUMBER = "#"  # a suffix for optimiser state that is a plain number, so that it is restored as one


class SharedWeights:
    """Keeps one copy of equal tensors, so that all clients share one CLIP in memory."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = defaultdict(list)

    def share(self, name: str, tensor: Tensor) -> Tensor:
        for kept in self._kept[name]:
            if kept.dtype == tensor.dtype and torch.equal(kept, tensor):
                return kept
        self._kept[name].append(tensor)
        return tensor


class Instance:
    """The Dassl trainer that `cfg` names, built on these examples. It shares its frozen weights through `pool`."""

    def __init__(
        self, cfg: CfgNode, classnames: Sequence[str], examples: Sequence[Example], pool: SharedWeights
    ) -> None:
        self.name: str = cfg.TRAINER.NAME
        dataset = _dataset(classnames, examples)
        # Register the client's images under the real dataset's name, since trainers look up the template by name.
        with patch.dict(DATASET_REGISTRY._obj_map, {cfg.DATASET.NAME: lambda _: dataset}):  # noqa: SLF001
            set_random_seed(cfg.SEED)
            self._trainer = trainer = TRAINER_REGISTRY.get(self.name)(cfg)
        self.random_state = torch.get_rng_state()  # the state in which Dassl's own training would start
        self.preprocess: Callable[[Image.Image], Tensor] = trainer.test_loader.dataset.transform
        trainer.update_lr = lambda names=None: None  # our round loop sets the learning rate

        registered = trainer._optims  # noqa: SLF001
        self._optimisers = {name: optimiser for name, optimiser in registered.items() if optimiser is not None}
        groups = [group for optimiser in self._optimisers.values() for group in optimiser.param_groups]
        self._multipliers = [group["lr"] / cfg.OPTIM.LR if cfg.OPTIM.LR else 1.0 for group in groups]
        stepped = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}
        attributes = {name: value for name, value in vars(trainer).items() if isinstance(value, nn.Module)}
        # One parent module gives each tensor a single name. Registered models come first, so their names are used.
        self._modules = nn.Module()
        models = trainer._models | {f"self_{name}": module for name, module in attributes.items()}  # noqa: SLF001
        self._modules._modules.update(models)  # noqa: SLF001
        parameters = dict(self._modules.named_parameters())
        self.parameters = {name: parameter for name, parameter in parameters.items() if id(parameter) in stepped}
        self._frozen = [parameter for name, parameter in parameters.items() if name not in self.parameters]
        for name in parameters.keys() - self.parameters.keys():
            parameters[name].data = pool.share(name, parameters[name].data)
        self._frozen_sum = self._sum_of_frozen()
        self._first_buffers = {name: pool.share(name, one.clone()) for name, one in self._modules.named_buffers()}

    @torch.no_grad()
    def load(self, parameters: Tensors, changed_buffers: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(parameters[name])
        for name, buffer in self._modules.named_buffers():
            value = changed_buffers.get(name, self._first_buffers.get(name, buffer))
            if value.shape != buffer.shape:
                raise UserError(f"{self.name}'s buffer {name} fits only its training classes; use PROTOCOL official")
            buffer.copy_(value)

    def changed_buffers(self) -> Tensors:
        """The buffers that training has changed. Saving the rest, such as token embeddings, would bloat checkpoints."""
        first, buffers = self._first_buffers, self._modules.named_buffers()
        return {name: one.clone() for name, one in buffers if name not in first or not torch.equal(one, first[name])}

    def train(self, epochs: range, lr: float, prox_mu: float, anchor: Tensors) -> float:
        """Run the trainer's own epochs, and return the mean of the `loss` that it reports (0 if it reports none).

        Args:
            epochs: the epoch numbers that the trainer sees.
            lr: the base learning rate. Each parameter group keeps its ratio to it.
            prox_mu: the weight of FedProx's proximal term.
            anchor: the tensors that the proximal term pulls towards, by parameter name.
        """
        trainer, step, losses = self._trainer, self._trainer.forward_backward, []

        def step_and_record(*batches: Any) -> Any:
            summary = step(*batches)
            losses.append(float((summary or {}).get("loss", 0)))
            return summary

        def pull_to_anchor(optimiser: torch.optim.Optimizer, *_: object) -> None:
            own = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
            for name, at in anchor.items():
                if id(parameter := self.parameters[name]) in own and parameter.grad is not None:
                    parameter.grad += prox_mu * (parameter.detach() - at.to(parameter))

        with ExitStack() as changes:
            changes.enter_context(patch.object(trainer, "forward_backward", step_and_record))
            for optimiser in self._optimisers.values():
                changes.enter_context(optimiser.register_step_pre_hook(pull_to_anchor))
            for trainer.epoch in epochs:
                for group, multiplier in zip(self._groups(), self._multipliers, strict=True):
                    group["lr"] = lr * multiplier
                trainer.before_epoch()
                trainer.run_epoch()
        if self._sum_of_frozen() != self._frozen_sum:
            raise UserError(
                f"{self.name} changes weights that no registered optimiser steps, and all clients share those; "
                "register their optimiser, or keep them in buffers"
            )
        return fmean(losses or [0])

    def logits(self, pixels: Tensor) -> Tensor:
        self._trainer.set_model_mode("eval")
        blank = torch.zeros(len(pixels), dtype=torch.long)
        images, _ = self._trainer.parse_batch_test({"img": pixels, "label": blank, "domain": blank})
        return self._trainer.model_inference(images).float()

    def optimiser_state(self) -> Tensors:
        return {
            f"{name}/{number}/{slot}{'' if isinstance(value, Tensor) else _NUMBER}": torch.as_tensor(value).clone()
            for name, optimiser in self._optimisers.items()
            for number, slots in optimiser.state_dict()["state"].items()
            for slot, value in slots.items()
            if value is not None
        }

    def restore_optimisers(self, state: Tensors) -> None:
        slots: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        for key, tensor in state.items():
            name, number, slot = key.rsplit("/", 2)
            value = tensor.item() if slot.endswith(_NUMBER) else tensor.clone()
            slots[name][int(number)][slot.removesuffix(_NUMBER)] = value
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(slots[name])})

    def _groups(self) -> Iterator[dict[str, Any]]:
        return chain.from_iterable(optimiser.param_groups for optimiser in self._optimisers.values())

    def _sum_of_frozen(self) -> float:
        return sum(parameter.detach().sum(dtype=torch.float64).item() for parameter in self._frozen)


def seed_python_and_numpy(rng: np.random.Generator) -> None:
    """Seed Python's and NumPy's global generators, which some of Dassl's samplers and transforms use."""
    seed = int(rng.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)


def stand_ins(classes: int) -> list[Example]:
    """One grey image for each class, to build an instance that only scores without showing it the test images."""
    grey = np.full((32, 32, 3), 128, np.uint8)
    return [Example(Picture("grey", grey), label) for label in range(classes)]


def _dataset(classnames: Sequence[str], examples: Sequence[Example]) -> DatasetBase:
    items = [Datum(_file_of(one.picture), one.label, one.domain, classnames[one.label]) for one in examples]
    dataset = DatasetBase(train_x=items, test=items)  # Dassl requires a test list, which we never use
    # Dassl would infer the classes from the training images, but a client may have images of only a few.
    dataset._num_classes, dataset._classnames = len(classnames), list(classnames)  # noqa: SLF001
    dataset._lab2cname = dict(enumerate(classnames))  # noqa: SLF001
    return dataset


def _file_of(picture: Picture) -> str:
    """The image's path. Dassl reads only files, so an array (as in CIFAR) is first saved to the cache as a PNG."""
    if isinstance(picture.source, str):
        return picture.source
    if not (file := cache_root() / "images" / f"{picture.identity}.png").is_file():
        picture.render().save(content := BytesIO(), "png")
        write_bytes(file, content.getvalue())
    return str(file)
