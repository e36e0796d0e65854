from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fed.data.images import Picture
from fed.data.streams import Example, deal_like, mixed_streams, natural_streams


def examples(name, labels):
    return [Example(Picture(f"{name} {number}", ""), label) for number, label in enumerate(labels)]


def test_a_shifted_set_follows_each_classs_own_size():
    held_out = [examples("one", [0, 0, 0, 1]), examples("two", [0, 1, 1])]
    shares = deal_like(examples("shifted", [0] * 10 + [1] * 3 + [2] * 5), held_out, np.random.default_rng(0))
    assert [Counter(one.label for one in share) for share in shares] == [{0: 7, 1: 1}, {0: 2, 1: 2}]


@given(st.lists(st.lists(st.integers(0, 4), min_size=1), min_size=1, max_size=6), st.lists(st.integers(0, 5)))
def test_shares_of_a_shifted_set_are_disjoint_and_leave_only_rounding(clients, labels):
    held_out, shifted = [examples(at, own) for at, own in enumerate(clients)], examples("shifted", labels)
    shares = deal_like(shifted, held_out, np.random.default_rng(0))
    dealt = [one for share in shares for one in share]
    assert len(set(dealt)) == len(dealt)
    assert all({one.label for one in share} <= set(own) for share, own in zip(shares, clients, strict=True))
    for label, left in Counter(one.label for one in set(shifted) - set(dealt)).items():
        holders = sum(label in own for own in clients)
        assert left < holders or not holders
    assert shares == deal_like(shifted, held_out, np.random.default_rng(0))


def test_mix_draws_from_all_but_ooc():
    held_out, shifted = [examples("own", [0] * 200), examples("other", [1] * 9)], examples("shifted", [0] * 600)
    streams = natural_streams(held_out, 0, {"a": shifted, "v2": []}, np.random.default_rng(0))
    sources = {name: Counter(one.picture.identity.split()[0] for one in stream) for name, stream in streams.items()}
    mix = sources.pop("mix")
    assert sources == {"ori": {"own": 200}, "a": {"shifted": 600}, "v2": {}, "ooc": {"other": 200}}
    assert (set(mix), mix.total()) == ({"own", "shifted"}, 200)
    assert 130 < mix["shifted"] < 170


def test_mixtures_hold_their_share_of_the_clients_own_images():
    held_out = [[Example(Picture(f"{client} {at}", ""), client) for at in range(8)] for client in range(3)]
    streams = mixed_streams(held_out, 1, np.random.default_rng(0))
    is_own = {name: [example.label == 1 for example in stream] for name, stream in streams.items()}
    assert is_own.pop("switch") == [True] * 8 + [False] * 8
    assert [(sum(own), len(own)) for own in is_own.values()] == [(count, 8) for count in (0, 2, 4, 6, 8)]
    assert is_own["50% usual"] != sorted(is_own["50% usual"], reverse=True)
