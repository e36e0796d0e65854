import open_clip
import pytest
import torch
from torch.nn import functional as F

import support
from fed import Backbone, Classes, UserError
from fed.federation.trainer_pool import TrainerPool
from fed.trainers.fedcsap import redundancy
from support import CLASSES, assert_same_values_and_gradients, make_trainer, random_batch, stir, text_features

KNOWN, LABELS = Classes(CLASSES), torch.tensor([0, 1, 2, 3, 4, 5, 0])


def block_means(clip, pixels):
    tower, means = clip.model.visual, []
    x = tower._embeds(pixels)  # noqa: SLF001
    for block in tower.transformer.resblocks:
        x = block(x)
        means.append(x[:, 1:].mean(1))
    return means


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, [0, 1, 2, 3]),
        ({"BLOCKS": 2}, [1, 3]),
        ({"BLOCKS": 1}, [3]),
        ({"STYLE": "none"}, [0, 1, 2, 3]),
        ({"STAGES": 0}, [0, 1, 2, 3]),
        ({"LAMBDA": 0.0}, [0, 1, 2, 3]),
        ({"BLOCKS": 12, "BLOCK_MERGE": "mean", "BLOCK_NORM": False, "STYLE": "image"}, [0, 1, 2, 3]),
    ],
)
def test_the_loss_equals_the_papers_equations_image_by_image(clip, options, blocks):
    trainer, batch, losses = stir(make_trainer(clip, "FedCSAP", **options)), random_batch(clip), []
    means = torch.stack(block_means(clip, batch.pixels), 1)[:, blocks]
    text_context = trainer.generator(clip.model.encode_text(support.tokenizer()(CLASSES), normalize=True))
    for own, feature, label in zip(means, batch.features, LABELS, strict=True):
        if options.get("STYLE") == "image":
            fused = torch.cat([own.mean(0), feature])
        else:
            fused = ((own - own.mean(1, keepdim=True)) / (own.var(1, correction=0, keepdim=True) + 1e-5).sqrt()).ravel()
            fused = fused if "STYLE" in options else torch.cat([fused, batch.features.mean(0)])
        assert len(trainer.injection) == options.get("STAGES", 2)
        for first, _, second, _ in trainer.injection:
            fused = fused * (second.weight @ (first.weight @ fused).relu()).sigmoid() + fused
        heads = zip(trainer.heads.weight.chunk(4), trainer.heads.bias.chunk(4), strict=True)
        context = text_context + torch.stack([weight @ fused + bias for weight, bias in heads])
        texts = text_features(clip, [context] * len(CLASSES), [f"X X X X {name}." for name in CLASSES])
        pairs = [F.cosine_similarity(context[j], context[k], 0).abs() for j in range(4) for k in range(4) if j != k]
        losses.append(
            -(clip.logit_scale * texts @ feature).log_softmax(0)[label] + options.get("LAMBDA", 0.1) * sum(pairs)
        )
    trainer.observe(batch)
    assert_same_values_and_gradients(trainer.loss(KNOWN, batch, LABELS), torch.stack(losses), trainer)


def test_the_redundancy_penalty_by_hand():
    context = torch.tensor([[3.0, 4.0], [-1.0, 0.0], [0.0, 2.0]])
    assert redundancy(context, unit=False) == 2 * (3 + 8 + 0)
    assert redundancy(context, unit=True) == pytest.approx(2 * (0.6 + 0.8))
    assert redundancy(0.01 * context, unit=True) == pytest.approx(2 * (0.6 + 0.8))


def test_it_starts_as_fedtpg(clip):
    batch, logits = random_batch(clip), []
    for name, options in (("FedTPG", {}), ("FedCSAP", {}), ("FedCSAP", {"ZERO_HEADS": False})):
        model = TrainerPool(make_trainer(clip, name, **options), "federated")
        logits.append(model.logits(model.trainer.state_dict(), KNOWN, batch))
    torch.testing.assert_close(logits[0], logits[1])
    assert not torch.allclose(logits[0], logits[2], atol=1e-2)


def test_without_visual_tokens_and_the_penalty_it_trains_as_fedtpg(train, tmp_path):
    bare = ["TRAINER.FEDCSAP.VISUAL_TOKENS", False, "TRAINER.FEDCSAP.LAMBDA", 0]
    results = train("run", *bare, "TRAINER.ROWS", "FedTPG,FedCSAP", "OPTIM.LR", 0.001, trainer="FedCSAP")
    tensors = support.stored_tensors(tmp_path / "run")
    fedtpg, fedcsap = (
        {key.removeprefix(name): tensor for key, tensor in tensors.items() if key.startswith(name)}
        for name in ("FedTPG", "FedCSAP")
    )
    assert fedtpg
    torch.testing.assert_close(fedcsap, fedtpg, rtol=1e-3, atol=1e-4)
    assert results["methods"]["FedCSAP"] == results["methods"]["FedTPG"]


def test_test_images_get_the_mean_style_of_training_unless_transductive(clip):
    batch = random_batch(clip)
    for style, expected in (("batch", batch[:5]), ("transductive", batch[5:])):
        model = TrainerPool(stir(make_trainer(clip, "FedCSAP", STYLE=style)), "federated", chunk=1)
        for rows in (slice(0, 3), slice(3, 5)):
            model.backward(KNOWN, batch[rows], LABELS[rows])
        model.logits(model.shared() | model.personal(), KNOWN, batch[5:])
        torch.testing.assert_close(model.trainer.batch_style, expected.features.mean(0))
        assert ("transductive" in "".join(model.trainer.notes)) == (style == "transductive")


def test_a_resnet_gives_its_four_stages():
    config = support.TINY | {"vision_cfg": {"image_size": 64, "width": 2, "layers": [1, 1, 1, 1]}}
    model = open_clip.CLIP(**config)
    open_clip.set_model_preprocess_cfg(model, vars(open_clip.transform.PreprocessCfg(size=64)))
    clip = Backbone(model, support.tokenizer())
    batch, tower = random_batch(clip), model.visual
    assert clip.image.block_widths == (8, 16, 32, 64)
    torch.testing.assert_close(batch.blocks[:, :8], tower.layer1(tower.stem(batch.pixels)).mean((2, 3)))
    assert TrainerPool(make_trainer(clip, "FedCSAP"), "federated").backward(KNOWN, batch, LABELS).isfinite()
    with pytest.raises(UserError, match="BLOCK_MERGE to join"):
        make_trainer(clip, "FedCSAP", BLOCK_MERGE="mean")
    with pytest.raises(UserError, match="need a ViT"):
        make_trainer(clip, "MaPLe").logits(KNOWN, batch)
