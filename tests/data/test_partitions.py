import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed import UserError
from fed.data._partitions import brfl, dirichlet, iid


def rng(seed=0):
    return np.random.default_rng(seed)


def as_lists(shares):
    return [[share.train.tolist(), share.val.tolist(), share.test.tolist()] for share in shares]


@given(
    classes=st.integers(2, 12),
    clients=st.integers(2, 25),
    size=st.integers(5, 30),
    spare=st.integers(0, 1),
    alpha=st.sampled_from([1e-4, 0.01, 0.5, 100]),
    seed=st.integers(0, 9),
)
def test_brfl_is_disjoint_even_and_repeatable(classes, clients, size, spare, alpha, seed):
    labels = rng(seed).integers(classes, size=clients * size + spare)
    shares = as_lists(brfl(labels, clients, alpha, rng(seed)))
    assert len({index for share in shares for part in share for index in part}) == clients * size
    train, test = 6 * size // 10, 2 * size // 10
    assert [list(map(len, share)) for share in shares] == [[train, size - train - test, test]] * clients
    assert shares == as_lists(brfl(labels, clients, alpha, rng(seed)))


def test_brfl_on_cifar_100_has_the_benchmarks_skew():
    labels = np.repeat(np.arange(100), 600)
    shares = [share for seed in range(5) for share in brfl(labels, 20, 0.01, rng(seed))]
    assert {(len(share.train), len(share.val), len(share.test)) for share in shares} == {(1800, 600, 600)}
    counts = [np.bincount(labels[np.concatenate([share.train, share.val, share.test])]) for share in shares]
    assert 16 < np.mean([np.count_nonzero(count) for count in counts]) < 24
    assert 9 < np.mean([np.searchsorted(np.sort(count)[::-1].cumsum(), 2700) + 1 for count in counts]) < 11.5


def test_brfl_with_three_classes_ends_and_says_so(caplog):
    assert len(brfl(np.repeat(np.arange(3), 200), 20, 0.01, rng())) == 20
    assert "most even one is used" in caplog.text


@given(clients=st.integers(2, 5), seed=st.integers(0, 99), skewed=st.booleans())
def test_official_splits_are_dealt_whole_and_once(clients, seed, skewed):
    splits = [np.repeat(np.arange(8), each) for each in (60, 5, 30)]
    shares = dirichlet(splits, clients, 0.5, rng(seed)) if skewed else iid(splits, clients, rng(seed))
    for labels, parts in zip(splits, zip(*as_lists(shares), strict=True), strict=True):
        assert sorted(index for part in parts for index in part) == list(range(len(labels)))
    if skewed:
        for share in shares:  # a client's test images follow its training images
            train, test = (np.bincount(splits[at][own], minlength=8) for at, own in ((0, share.train), (2, share.test)))
            assert np.abs(train / 2 - test).max() <= 1


def test_too_many_clients_are_refused_with_the_number_that_fits():
    labels = np.arange(42) % 2
    with pytest.raises(UserError, match="NUM_CLIENTS to 8 or fewer"):
        brfl(labels, 9, 0.1, rng())
    with pytest.raises(UserError, match="NUM_CLIENTS to 42 or fewer"):
        iid([labels] * 3, 43, rng())
    with pytest.raises(UserError, match=r"raise FED\.ALPHA"):
        dirichlet([np.arange(400) % 2] * 3, 20, 1e-4, rng())
