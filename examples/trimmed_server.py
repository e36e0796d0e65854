"""A server rule of your own, for any trainer.

fedprompt train --import examples/trimmed_server.py --trainer PromptFL --dataset demo FED.SERVER Trimmed
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fed import SERVER_REGISTRY, Option, Server, Upload


@SERVER_REGISTRY.register()
class Trimmed(Server):
    """The mean of each coordinate, without its highest and lowest values."""

    # The key SERVER.TRIMMED.SHARE.
    defaults = {"SHARE": Option(0.2, at_least=0, at_most=0.49, help="the share of the uploads to drop at each end")}

    def aggregate(self, uploads: Mapping[str, Upload]) -> dict[str, Tensor]:
        dropped, means = int(self.options.SHARE * len(uploads)), {}
        for name in self.shared:
            ordered = torch.stack([upload.tensors[name] for upload in uploads.values()]).sort(dim=0).values
            means[name] = ordered[dropped : len(uploads) - dropped].mean(0)
        return means
