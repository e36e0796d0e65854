import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed import UserError
from fed.data.partitions import brfl, dirichlet, iid, pathological, per_domain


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
    assert_dealt_whole_and_once(shares, splits)
    again = dirichlet(splits, clients, 0.5, rng(seed)) if skewed else iid(splits, clients, rng(seed))
    assert as_lists(again) == as_lists(shares)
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


def assert_dealt_whole_and_once(shares, splits):
    for labels, parts in zip(splits, zip(*as_lists(shares), strict=True), strict=True):
        assert sorted(index for part in parts for index in part) == list(range(len(labels)))


@given(classes=st.integers(2, 60), clients=st.integers(1, 30), seed=st.integers(0, 9))
def test_pathological_gives_each_class_to_one_client_or_names_a_count_that_can(classes, clients, seed):
    splits = [rng(seed).permutation(np.repeat(np.arange(classes), each)) for each in (3, 0, 2)]
    try:
        shares = pathological(splits, clients)
    except UserError as error:
        assert len(pathological(splits, fewer := int(str(error).split()[-1]))) == fewer < clients
        return
    assert_dealt_whole_and_once(shares, splits)
    owned = [set(splits[0][share.train]) for share in shares]
    assert owned == [set(splits[2][share.test]) for share in shares]
    assert (len(owned), sum(map(len, owned)), all(owned)) == (clients, classes, True)
    assert as_lists(shares) == as_lists(pathological(splits, clients))


@pytest.mark.parametrize(("classes", "sizes"), [(37, [4] * 9 + [1]), (47, [5] * 9 + [2]), (102, [10] * 9 + [12])])
def test_pathological_has_fedotps_sizes_and_order(classes, sizes):
    shares, order = pathological([np.arange(classes)] * 3, 10), list(range(classes))
    random.seed(2023)
    random.shuffle(order)
    assert [len(share.train) for share in shares] == sizes
    assert set(shares[1].train) == set(order[sizes[0] : 2 * sizes[0]])


@given(count=st.integers(2, 4), each=st.integers(1, 4), alpha=st.sampled_from([1e-3, 0.5]), seed=st.integers(0, 99))
def test_a_client_of_a_domain_has_only_that_domain_and_drawing_ends(count, each, alpha, seed):
    splits = [rng(seed).integers(3, size=size * count) for size in (40, 5, 20)]
    domains = [rng(seed).permutation(np.arange(len(labels)) % count) for labels in splits]
    try:
        shares = per_domain(splits, domains, each, alpha, rng(seed))
    except UserError as error:
        assert (each > 2, alpha, "FED.CLIENTS_PER_DOMAIN" in str(error)) == (True, 1e-3, True)
        return
    assert_dealt_whole_and_once(shares, splits)
    for number, share in enumerate(as_lists(shares)):
        assert {domain for of, own in zip(domains, share, strict=True) for domain in of[own]} == {number // each}
        assert min(len(share[0]), len(share[2])) >= 2
    assert as_lists(shares) == as_lists(per_domain(splits, domains, each, alpha, rng(seed)))
