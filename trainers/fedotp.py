"""FedOTP (Li et al. 2024, "Global and Local Prompts Cooperation via Optimal Transport for Federated Learning")."""

import torch
from torch import Tensor

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, class_texts, initial_context

__all__ = ["FedOTP"]

_SHARE_THAT_LEAVES = 0.3


@TRAINER_REGISTRY.register()
class FedOTP(ContextTrainer):
    """A global and a local prompt, matched to an image's patches by unbalanced optimal transport."""

    personal = ("local_ctx",)
    needs = ("patches",)
    first_round_needs_all = True
    uses_learned_class_features = True
    defaults = {
        "N_CTX": Option(16, at_least=1, help="tokens of each of the two contexts"),
        "GAMMA": Option(0.8, above=0, at_most=1, help="the mass that is transported from the prompts to the patches"),
        "EPS": Option(
            0.1,
            at_least=0.005,
            help="ε, the weight of the plan's entropy. Below 0.005, exp(−2/ε) is too small to work with even in "
            "double precision",
        ),
        "BALANCED": Option(False, help="use plain Sinkhorn, in which every patch takes its full share"),
        "THRESH": Option(
            1e-3, at_least=0, help="the iteration stops when the mean change of its scaling vector is below this"
        ),
        "MAX_ITER": Option(100, at_least=1, help="the iteration stops after this many steps in any case"),
    }

    def build(self) -> None:
        self.ctx, self.local_ctx = (initial_context(self.clip, self.options.N_CTX) for _ in range(2))

    def learned_prompt(self, classes: Classes) -> Prompt:
        return Prompt(torch.stack([self.ctx, self.local_ctx]), class_texts(classes))

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        options = self.options
        similarity = torch.einsum("bpe,nce->bcnp", batch.patches, self.learned_class_features(classes))
        mass = None if options.BALANCED else options.GAMMA
        plan = _transport(similarity.detach(), options.EPS, mass, options.THRESH, options.MAX_ITER)
        return self.clip.logit_scale * (plan * similarity).sum((-2, -1))


def _transport(similarity: Tensor, eps: float, mass: float | None, threshold: float, iterations: int) -> Tensor:
    """The entropic plan of each [prompts, patches] matrix.

    The prompts send `mass` in equal parts, and no patch takes more than 1/patches. With no mass given, each patch
    takes exactly that. Each problem stops by itself, so none depends on its batch.
    """
    prompts, patches = similarity.shape[-2:]
    kernel = ((similarity.double() - 1) / eps).exp().reshape(-1, prompts, patches)  # a float underflows at ε = 0.01
    a, b = 1 / patches, (mass or 1) / prompts
    plan, v = torch.empty_like(kernel), kernel.new_ones(len(kernel), prompts, 1)
    moving = torch.arange(len(kernel), device=kernel.device)
    for remaining in reversed(range(iterations)):
        arriving = v[:, :1] / a * kernel[:, :1]  # vᵀK / a, by rows: a product of matrices this small is slower
        for prompt in range(1, prompts):
            arriving.addcmul_(v[:, prompt, None] / a, kernel[:, prompt, None])
        u = arriving.clamp_(min=0 if mass is None else 1).reciprocal_()
        after = b / (kernel * u).sum(2, keepdim=True)
        done = (after - v).abs().mean((1, 2)) < threshold
        v = torch.where(done[:, None, None], v, after)  # one that is done repeats its last step
        # Most settle long before the slowest. On a CPU they leave; to count them on a GPU would be to wait for it.
        if remaining and kernel.is_cpu and done.sum() > _SHARE_THAT_LEAVES * len(done):
            plan[moving[done]] = after[done] * kernel[done] * u[done]
            moving, kernel, u, v, after = (part[~done] for part in (moving, kernel, u, v, after))
            if not len(moving):
                break
    return plan.index_copy_(0, moving, after * kernel * u).to(similarity.dtype).view(similarity.shape)
