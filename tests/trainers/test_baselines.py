"""Each baseline against its definition, written out plainly."""

import open_clip
import pytest
import torch
from torch.nn import functional as F

import support
from fed import Backbone, Classes, Prompt, UserError
from fed.federation.trainer_pool import TrainerPool
from support import assert_same_values_and_gradients, make_trainer, random_batch, stir, text_features, tokenizer

NAMES = ("cat", "maple tree", "Boeing 737-800")
KNOWN = Classes(NAMES, "a photo of a {}, a type of thing.")


def sentences(form):
    return [form.format(name) for name in NAMES]


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("position", "form"), [("end", "X X X X X {}."), ("middle", "X X {} X X X."), ("front", "{} X X X X X.")]
)
def test_coop_at_each_name_position(clip, position, form, per_class):
    trainer = make_trainer(clip, "CoOp", NAMES, N_CTX=5, CSC=per_class, CLASS_TOKEN_POSITION=position)
    batch = random_batch(clip)
    assert trainer.ctx.shape == (3, 5, 16)[not per_class :]
    expected = clip.logit_scale * batch.features @ text_features(clip, trainer.ctx.expand(3, 5, 16), sentences(form)).T
    assert_same_values_and_gradients(trainer.logits(KNOWN, batch), expected, trainer)


def test_a_context_made_of_words_starts_as_zero_shot_clip(clip):
    trainer, batch = make_trainer(clip, "CoOp", CTX_INIT="a_photo_of_a", CSC=True), random_batch(clip)
    texts = clip.model.encode_text(tokenizer()(sentences("a photo of a {}.")), normalize=True)
    assert trainer.ctx.shape == (4, 16)
    torch.testing.assert_close(trainer.logits(KNOWN, batch), clip.logit_scale * batch.features @ texts.T)


def test_per_class_contexts_follow_their_names_and_refuse_new_ones(clip):
    trainer, batch = make_trainer(clip, "FedCoOp", NAMES, CSC=True), random_batch(clip)
    torch.testing.assert_close(trainer.logits(Classes(NAMES[:0:-1]), batch), trainer.logits(KNOWN, batch)[:, [2, 1]])
    with pytest.raises(UserError, match=r"class 'dog'.*TRAINER\.FEDCOOP\.CSC False"):
        trainer.logits(Classes(("cat", "dog")), batch)


def test_cocoop_equals_a_loop_over_images(clip):
    trainer, batch, rows = stir(make_trainer(clip, "CoCoOp", N_CTX=3)), random_batch(clip), []
    first, _, second = trainer.meta_net
    with torch.no_grad():
        first.bias += 1  # or its one hidden unit may never fire
    for feature in batch.features:
        context = trainer.ctx + second.weight @ (first.weight @ feature + first.bias).relu() + second.bias
        rows.append(clip.logit_scale * text_features(clip, [context] * 3, sentences("X X X {}.")) @ feature)
    assert_same_values_and_gradients(trainer.logits(KNOWN, batch), torch.stack(rows), trainer)


def test_kgcoop_adds_eight_times_the_mean_cosine_distance(clip):
    trainer, batch, labels = make_trainer(clip, "KgCoOp"), random_batch(clip, 3), torch.tensor([2, 0, 1])
    learned = text_features(clip, [trainer.ctx] * 3, sentences("X X X X {}."))
    hand_written = clip.model.encode_text(tokenizer()(sentences(KNOWN.template)))
    expected = F.cross_entropy(clip.logit_scale * batch.features @ learned.T, labels)
    expected += 8 * (1 - F.cosine_similarity(learned, hand_written).mean())
    assert_same_values_and_gradients(trainer.loss(KNOWN, batch, labels).mean(), expected, trainer)


@pytest.mark.parametrize("shares_prefix", [True, False])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_maple_equals_both_towers_written_out(depth, shares_prefix):
    clip = support.tiny_backbone()
    clip.text.shares_prefix = shares_prefix
    trainer, batch, tower = (
        stir(make_trainer(clip, "MaPLe", PROMPT_DEPTH=depth)),
        random_batch(clip),
        clip.model.visual,
    )
    texts = text_features(clip, [trainer.ctx] * 3, sentences("X X of a {}."), trainer.deep)
    visual = [couple(prompt) for couple, prompt in zip(trainer.couplings, [trainer.ctx, *trainer.deep], strict=True)]
    features = []
    for pixels in batch.pixels:
        x = torch.cat([tower.class_embedding[None], tower.conv1(pixels).flatten(1).T]) + tower.positional_embedding
        x = tower.ln_pre(torch.cat([x, visual[0]]))
        for number, block in enumerate(tower.transformer.resblocks):
            x = block((torch.cat([x[:-2], visual[number]]) if 1 <= number < depth else x)[None])[0]
        features.append(tower.ln_post(x[0]) @ tower.proj)
    expected = clip.logit_scale * F.normalize(torch.stack(features)) @ texts.T
    torch.testing.assert_close(trainer.logits(KNOWN, batch), expected, rtol=0, atol=1e-4)
    if depth > 1:
        assert_same_values_and_gradients(trainer.logits(KNOWN, batch), expected, trainer)


def test_maple_starts_from_its_words_and_goes_no_deeper_than_the_towers(clip):
    trainer = make_trainer(clip, "MaPLe")
    assert torch.equal(trainer.ctx, clip.model.token_embedding.weight[tokenizer().encode("a photo")])
    first, second, third = (couple.weight for couple in trainer.couplings)
    assert torch.equal(second, third) and second is not third and not torch.equal(first, second)
    assert "3 blocks deep" in trainer.notes[0]


def test_fedtpg_equals_its_four_steps(clip):
    trainer, batch = stir(make_trainer(clip, "FedTPG")), random_batch(clip)
    generator, attention = trainer.generator, trainer.generator.attention
    names = generator.name_norm(clip.model.encode_text(tokenizer()(NAMES), normalize=True))
    inputs = generator.query_norm(generator.queries), names, names
    query, key, value = map(F.linear, inputs, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3))
    heads = [slice(first, first + 4) for first in range(0, 16, 4)]
    mixed = torch.cat([(query[:, head] @ key[:, head].T / 2).softmax(1) @ value[:, head] for head in heads], 1)
    attended = attention.out_proj(mixed)
    hidden = generator.widen(generator.norm(attended))
    context = attended + generator.narrow(hidden[:, :64] * F.gelu(hidden[:, 64:]))
    expected = clip.logit_scale * batch.features @ text_features(clip, [context] * 3, sentences("X X X X {}.")).T
    assert_same_values_and_gradients(trainer.logits(KNOWN, batch), expected, trainer)
    torch.testing.assert_close(trainer.prompt(Classes(NAMES[::-1])).context, context)
    assert not torch.allclose(trainer.prompt(Classes(NAMES[:2])).context, context, atol=1e-3)


def test_deep_prompts_beyond_the_tower_are_refused(clip):
    with pytest.raises(ValueError, match="2 deep prompts at most"):
        clip.text.encode(Prompt(torch.zeros(2, 16), NAMES, deep=torch.zeros(3, 2, 16)))


def test_values_trained_and_uploaded_on_vit_b16():
    clip = Backbone(open_clip.create_model("ViT-B-16"), tokenizer())
    published = {
        "CoOp": 8_192,
        "PromptFL": 8_192,
        "FedCoOp": 2_048,
        "FedKgCoOp": 2_048,
        "FedCoCoOp": 35_360,
        "FedMaPLe": 3_555_072,
        "FedTPG": 4_206_080,
        "FedCSAP": 4_206_080 + 2 * 2 * 3584 * 224 + 4 * (3584 + 1) * 512,
    }
    for name, count in published.items():
        model = TrainerPool(make_trainer(clip, name), "federated")
        assert sum(tensor.numel() for tensor in model.parameters.values()) == count
        assert sum(tensor.numel() for tensor in model.shared().values()) == count
