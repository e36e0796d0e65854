import json
import math
from types import SimpleNamespace

import pytest
import torch
from scipy import integrate, stats
from torch.nn import functional as F

from fed import Batch, Deployed
from fed.federation.in_process import InProcess
from fed.testtime.hook import Hook
from fed.utils.tensor_files import read_tensors
from support import make_hook

COUNTS = torch.tensor([30.0, 10, 0, 0, 0, 0, 0, 0])
SHARES, EVEN = COUNTS / 40, torch.full((8,), 1 / 8)
PLAIN = {"CAUTION": False, "PRIOR_POWER": 1}
BLEND = ["FED.FINETUNE_EPOCHS", 1, "TTA.METHODS", "Blend"]


def drawn(shares, count, seed=0):
    """Labels, and logits that are exactly calibrated for even classes."""
    rng = torch.Generator().manual_seed(seed)
    labels = shares.multinomial(count, replacement=True, generator=rng)
    return 2.5 * (2.5 * F.one_hot(labels, 8) + torch.randn(count, 8, generator=rng)), labels


def deployed(local_shift=0.0, temperature=1.0):
    """An image's features are its logits, and each model adds a shift to them."""
    calibration = {"counts": COUNTS, "temperature": torch.tensor(temperature), "margin": torch.tensor(5.5)}
    shifts = {"global": 0.0, "local": local_shift}
    models = {which: SimpleNamespace(logits=lambda batch, by=by: batch.features + by) for which, by in shifts.items()}
    return Deployed(None, None, models, 0.0, calibration=calibration)


def adapted(name, logits, model=None, **options):
    hook = make_hook(name, **options)
    return hook.adapter(hook.options).predict(model or deployed(), Batch.of(features=logits))


@pytest.mark.parametrize("factor", [0.5, 1, 5])
def test_the_temperature_cancels_a_factor(factor):
    logits, labels = drawn(EVEN, 4000)
    kept = make_hook("Blend").calibration(deployed(), Batch.of(features=factor * logits), labels)
    assert kept["temperature"] == pytest.approx(factor, rel=0.05)
    assert kept["counts"].tolist() == [labels.tolist().count(label) for label in range(8)]


@pytest.mark.parametrize("usual", [0, 0.3, 1])
def test_with_equal_prompts_it_is_the_posterior_under_the_likeliest_mixture(usual):
    logits, _ = drawn(usual * SHARES + (1 - usual) * EVEN, 3000)
    probabilities, readings = adapted("Blend", 3 * logits, deployed(temperature=3.0), **PLAIN)
    q, w = logits.softmax(1), 1 - readings["unusual_share"]
    likeliest = max(torch.linspace(0, 1, 501), key=lambda w: (q @ (w * SHARES + (1 - w) * EVEN)).log().sum())
    assert w == pytest.approx(likeliest.item(), abs=0.005) and w == pytest.approx(usual, abs=0.03)
    torch.testing.assert_close(probabilities, F.normalize(q * (w * SHARES + (1 - w) * EVEN), p=1), rtol=0, atol=1e-3)


def test_one_image_by_hand():
    q = torch.tensor([[0.1, 0.3, 0.6, 0, 0, 0, 0, 0]])
    model = deployed(local_shift=torch.tensor([math.log(3), 0, 0, 0, 0, 0, 0, 0]))
    r = 1.2 / 2.2  # ρ = 8 · (0.75 · 0.1 + 0.25 · 0.3), from w = 0.5; the local prompt then gives 0.3 to both classes
    found, readings = adapted("Blend", q.log(), model, ONLINE=True, **PLAIN)
    assert found[0, :3].tolist() == pytest.approx([r * 0.75 + (1 - r) * 0.1, r * 0.25 + (1 - r) * 0.3, (1 - r) * 0.6])
    assert readings["unusual_share"] == pytest.approx(1 - (r + 0.5) / 2)
    assert adapted("LocalPrior", q.log(), model)[0][0, :3].tolist() == pytest.approx([0.75, 0.25, 0])
    assert adapted("MeanOfPrompts", q.log(), model)[0][0, :3].tolist() == pytest.approx([0.175, 0.275, 0.55])


def test_the_prior_power_by_hand():
    logits = torch.tensor([[0.0, 0, -40, -40, -40, -40, -40, -40]])
    assert adapted("Blend", logits)[0][0, 0] == pytest.approx(3**0.5 / (3**0.5 + 1), abs=1e-4)


@pytest.mark.parametrize(("online", "factors"), [(False, [5.5 / 2.625] * 2), (True, [5.5 / 3.5, 5.5 / 2.625])])
def test_caution_raises_the_temperature_by_the_loss_of_margin_and_never_lowers_it(online, factors):
    logits = torch.tensor([[4.0], [2.0]]) * F.one_hot(torch.tensor([0, 5]), 8)  # margins of 3.5 and 1.75
    for given, expected in ((logits, logits / torch.tensor(factors)[:, None]), (9 * logits, 9 * logits)):
        found = adapted("Blend", given, ONLINE=online)[0]
        torch.testing.assert_close(found, adapted("Blend", expected, ONLINE=online, CAUTION=False)[0])


def test_btfl_matches_its_rule_written_out():
    shift = torch.tensor([2.0, 1, 0, 0, 0, 0, 0, 0])
    model, hook = deployed(shift), make_hook("BTFL")
    training, labels = drawn(SHARES, 400)
    model.calibration.update(kept := hook.calibration(model, Batch.of(features=training), labels))
    logits = 0.8 * torch.cat([drawn(SHARES, 60, seed=1)[0], drawn(EVEN, 120, seed=2)[0]])
    usual_q, usual_l = kept["entropies"].tolist()
    shares, counts, seen, expected = kept["counts"] / 400, [1, 1], set(), []
    for row in logits:
        q, own = (row / kept["temperature"]).softmax(0), ((row + shift) / kept["temperature"]).softmax(0)
        h_q, h_l, here = stats.entropy(q), stats.entropy(own), float(q @ shares)
        x = math.log(here) * math.exp(min(50, h_l / usual_l - 1)) + math.log(8) * math.exp(h_q / math.log(8) - 1)
        bounded = 1 + 4 * math.tanh(math.exp(min(abs(x), 9)) - 1)
        ratio = bounded if x > 0 else 1 / bounded
        weight = integrate.quad(lambda m, r=ratio, c=counts: stats.beta.pdf(m, *c) * m / (m + (1 - m) * r), 0, 1)[0]
        expected.append(F.normalize(q**weight * own ** (1 - weight), p=1, dim=0))
        counts[0] += here < 1 / 8 and h_q < usual_q and h_l > usual_l
        counts[1] += here > 1 / 8 and h_q > usual_q and h_l < usual_l
        seen.add(tuple(counts))
        counts = [1 + count / sum(counts) for count in counts] if sum(counts) > 10 else counts
    assert len(seen) > 9
    torch.testing.assert_close(adapted("BTFL", logits, model, MEMORY=10)[0], torch.stack(expected), rtol=0, atol=2e-3)


def test_online_it_never_looks_ahead_and_follows_a_change():
    logits = torch.cat([drawn(SHARES, 300)[0], drawn(EVEN, 300)[0]])
    (first, before), (whole, after) = (adapted("Blend", part, ONLINE=True) for part in (logits[:300], logits))
    torch.testing.assert_close(whole[:300], first)
    assert before["unusual_share"] < 0.15 and after["unusual_share"] > 0.75


def test_prior_em_finds_the_streams_class_shares():
    shares = torch.tensor([0.5, 0.2, 0.2, 0.1, 0, 0, 0, 0])
    logits, _ = drawn(shares, 4000)
    posterior, _ = adapted("PriorEM", logits)
    torch.testing.assert_close(posterior.mean(0), shares, rtol=0, atol=0.02)
    torch.testing.assert_close(posterior, F.normalize(logits.softmax(1) * posterior.mean(0), p=1), rtol=0, atol=5e-3)


def test_the_calibration_is_saved_on_the_client_and_in_no_reply(train, tmp_path, monkeypatch, refusal):
    replies, call = [], InProcess.call
    monkeypatch.setattr(InProcess, "call", lambda *asked: replies.append(call(*asked)) or replies[-1])
    results = train("run", *BLEND)
    for client, counts in results["label_counts"].items():
        kept = read_tensors(tmp_path / f"run/PromptFL/clients/{client}/calibration-Blend.safetensors")[0]
        assert kept["counts"].tolist() == [counts.get(str(label), 0) for label in range(6)]
    messages = [message for reply in replies for message in reply.values()]
    assert {name for message in messages for name in message.tensors} == {"ctx"}
    sent = json.dumps([message.values for message in messages])
    assert "unusual_share" in sent and "[" not in sent[1:]
    assert "calibrated on a client's own classes" in refusal(train, "new", *BLEND, "PROTOCOL", "base2new")


def test_harder_streams_and_their_figures(train, monkeypatch):
    lengths, running = [], Hook.run
    monkeypatch.setattr(Hook, "run", lambda *given: lengths.append(len(given[2])) or running(*given))
    results = train("run", *BLEND, "BRFL.STREAMS", "mixtures", "TTA.STREAM_LENGTH", 5)
    assert lengths == ([5, 3] * 5 + [5, 5, 5, 1]) * 3
    assert list(results["methods"]["Blend"]) == [*(f"{share}% usual" for share in range(0, 101, 25)), "switch", "avg"]
    scores = [streams["switch"] for streams in results["clients"]["Blend"].values()]
    assert results["worst_client"]["Blend"]["switch"] == min(score["accuracy"] for score in scores)
    errors = [score["calibration_error"] for score in scores]
    assert results["calibration_error"]["Blend"]["switch"] == pytest.approx(sum(errors) / 3)
