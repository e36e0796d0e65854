from dataclasses import astuple, replace

import pytest
import torch
from torch.nn import functional as F

from fed import Batch, Prompt, Stream, UserError
from fed.testtime.models import clip_prompt
from fed.trainers.adapters import tuning
from fed.trainers.adapters.moda import alignment, statistics
from support import CLASSES, make_hook, tokenizer

SKEWED = [70, 20, 5, 3, 1, 1]


@pytest.mark.parametrize(
    ("counts", "classes", "d_max", "expected"),
    [
        ([5, 5, 5, 5], 10, "1-1/k", [0.833333, 0.602060, 1, 0.285714, 0.611001, 0.061100]),
        ([6, 5, 0, 5, 4], 10, "1-1/k", [0.827778, 0.597688, 0.993333, 0.285714, 0.603776, 0.053875]),
        (SKEWED, 100, "1-1/k", [0.471111, 0.199482, 0.559680, 0.056604, 0.103966, -0.210014]),
        (SKEWED, 100, "1/k", [0.471111, 0.199482, 0, 0.056604, 0, -0.313979]),
        ([12], 100, "1-1/k", [0, 0, 1, 0.009901, 0, 0]),
    ],
)
def test_moda_against_worked_values(counts, classes, d_max, expected):
    found = statistics(counts, classes, d_max)
    assert [*astuple(found), found.moda, alignment(counts, classes, 0.9, d_max)] == pytest.approx(expected, abs=1e-6)


def adapt(model, stream, **options):
    return make_hook("COTE", **options).run(model, stream)


def plain_logits(model, prompt, features):
    return model.clip.logit_scale * features @ model.clip.text.encode_plainly(prompt).T


def confidence(model, stream, prompt=None):
    return plain_logits(model, prompt or model.clip_prompt, stream.features).softmax(1).amax(1)


def between(confidences):
    return confidences.sort().values[len(confidences) // 2 - 1 :][:2].mean().item()


def plain_cote(model, stream, route, tau, low_loss):
    """One image at a time, through open_clip's padded pass and torch's SGD."""

    def trainable(prompt):
        context = prompt.context.clone().requires_grad_()
        return Prompt(context, prompt.texts), torch.optim.SGD([context], lr=model.lr)

    def step(optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    features, is_high = stream.features, confidence(model, stream) > tau
    high = [at for at in range(len(stream)) if is_high[at]]
    start = model.global_prompt if route == "global" else model.local_prompt
    labels = plain_logits(model, start, features).argmax(1)
    refined, optimiser = trainable(start)
    for first in range(0, len(high), model.batch_size):
        batch = high[first : first + model.batch_size]
        losses = [F.cross_entropy(plain_logits(model, refined, features[at]), labels[at]) for at in batch]
        step(optimiser, sum(losses) / len(batch))

    logits = []
    for at in range(len(stream)):
        prompt = refined
        if not is_high[at]:
            prompt, optimiser = trainable(model.clip_prompt if route == "global" else model.local_prompt)
            p = plain_logits(model, prompt, stream.views(torch.tensor([at]))[0]).softmax(1)
            entropies, order = (-(p * p.log()).sum(1)).sort()
            mean = p[order[:2]].mean(0)  # a tenth of 20 views
            step(optimiser, -entropies[-2:].mean() if low_loss == "paper" else -(mean * mean.log()).sum())
        logits.append(plain_logits(model, prompt, features[at]))
    return torch.stack(logits).softmax(1).detach()


@pytest.mark.parametrize("low_loss", ["paper", "tpt"])
@pytest.mark.parametrize(("route", "stability"), [("global", 0), ("local", 2)])
def test_cote_equals_a_plain_loop_over_images(model, stream, monkeypatch, route, stability, low_loss):
    model = replace(model, chunk=5)
    monkeypatch.setattr(tuning, "IMAGES_AT_ONCE", 7)
    tau = between(confidence(model, stream))
    probabilities, readings = adapt(model, stream, TAU=tau, LAMBDA=stability, LOW_LOSS=low_loss, TIE=route)
    assert (readings["route"], readings["high_share"]) == (route, 0.5)
    torch.testing.assert_close(probabilities, plain_cote(model, stream, route, tau, low_loss), rtol=0, atol=1e-4)


def test_each_step_changes_its_own_images_and_no_others(model, stream):
    tau = between(confidence(model, stream))
    is_high = confidence(model, stream) > tau
    routed, _ = adapt(model, stream, TAU=tau, HIGH_LR=0, LOW_LR=0)
    for switched_off, changed in (("LOW_LR", is_high), ("HIGH_LR", ~is_high)):
        stepped, _ = adapt(model, stream, TAU=tau, **{switched_off: 0})
        assert torch.equal((stepped - routed).abs().amax(1) > 1e-4, changed)


def test_the_low_step_raises_entropy_as_printed_and_lowers_it_as_tpt_does(model, stream):
    one_view = Stream(stream.pictures, stream.encode, 1, views=1)
    before, raised, lowered = (
        tuning.entropy(adapt(model, one_view, TAU=1, **options)[0].log())
        for options in ({"LOW_LR": 0}, {"LOW_LR": 1e-5}, {"LOW_LR": 1e-5, "LOW_LOSS": "tpt"})
    )
    assert (lowered < before).all()
    assert (before < raised).all()


def with_random_features(stream):
    stream.features = F.normalize(torch.randn(24, 16, generator=torch.Generator().manual_seed(0)), dim=1)
    stream.batch = Batch.of(features=stream.features)
    return stream


def test_the_keys_say_whose_predictions_route_and_split(model, stream):
    prompts = {"local": model.local_prompt, "global": model.global_prompt, "clip": model.clip_prompt}
    spread = with_random_features(stream)
    psis = set()
    for name, prompt in prompts.items():
        counts = plain_logits(model, prompt, spread.features).argmax(1).bincount().tolist()
        psi = adapt(model, spread, HISTOGRAM=name, LOW_LR=0)[1]["psi"]
        assert psi == pytest.approx(alignment(counts, len(CLASSES), 0.9))
        psis.add(psi)
    assert len(psis) == 3
    tau = between(confidence(model, spread, model.local_prompt))
    assert adapt(model, spread, CONFIDENCE="local", TAU=tau, LOW_LR=0)[1]["high_share"] == 0.5
    assert adapt(model, spread, TAU=tau, LOW_LR=0)[1]["high_share"] != 0.5


def test_a_stream_of_one_image_stays_with_the_local_prompt(model, stream):
    _, readings = adapt(model, Stream(stream.pictures[:1], stream.encode, 1, 4))
    assert (readings["psi"], readings["route"]) == (0, "local")


@pytest.mark.parametrize(
    ("options", "psi"),
    [  # from the worked values above, and G = 0.841751 and E = 0.389076 for six even classes of a hundred
        ({"statistic": "gini"}, 0.471111 - 0.9 * 0.841751),
        ({"statistic": "entropy"}, 0.199482 - 0.9 * 0.389076),
        ({"statistic": "regularity"}, 0.559680 - 0.9),
        ({"phi": 0}, 0.471111 * 0.199482 - 0.9 * 0.841751 * 0.389076),
        ({"phi": 0.25}, (0.471111 * 0.199482) ** 0.75 * 0.559680**0.25 - 0.9 * (0.841751 * 0.389076) ** 0.75),
        ({"phi": 1}, 0.559680 - 0.9),
    ],
)
def test_the_ablated_alignments_against_worked_values(model, stream, options, psi):
    assert alignment(SKEWED, 100, 0.9, **options) == pytest.approx(psi, abs=1e-5)
    assert alignment([12], 100, 0.9, **options) == 0
    stream = with_random_features(stream)
    counts = plain_logits(model, model.local_prompt, stream.features).argmax(1).bincount().tolist()
    found = adapt(model, stream, LOW_LR=0, **{key.upper(): value for key, value in options.items()})[1]["psi"]
    assert found == pytest.approx(alignment(counts, len(CLASSES), 0.9, **options))
    assert found != pytest.approx(alignment(counts, len(CLASSES), 0.9))


@pytest.mark.parametrize("routing", [True, False])
@pytest.mark.parametrize(("branch", "tau"), [("high", 0), ("low", 1)])
def test_one_branch_takes_every_image(model, stream, branch, tau, routing):
    found, _ = adapt(model, stream, BRANCH=branch, ROUTING=routing, TAU=1 - tau, LAMBDA=0, TIE="global")
    expected = plain_cote(model, stream, "global" if routing else "local", tau, "paper")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_rate_that_gives_nan_is_reported(model, stream):
    with pytest.raises(UserError, match=r"COTE\.predict gave NaN"):
        adapt(replace(model, lr=1e38), stream)


def test_a_template_that_starts_with_the_name_gets_words_to_tune(clip):
    prompt = clip_prompt(clip, "{} texture.", ("banded", "dotted"))
    expected = clip.model.encode_text(tokenizer()(["a photo of a banded texture."]), normalize=True)
    assert len(prompt.context) == 4
    torch.testing.assert_close(clip.text.encode(prompt)[:1], expected)
