from collections import Counter

import pytest

from fed import DatasetBase, Datum
from fed.data.subsets import keep_classes, keep_shots


def dataset_of(sizes):
    def items(split):
        return [
            Datum(f"{split}/{label}/{n}", label, classname=f"c{label}")
            for label, size in enumerate(sizes)
            for n in range(size)
        ]

    return DatasetBase(items("train"), val=items("val"), test=items("test"))


def sizes_of(items):
    return list(Counter(item.label for item in items).values())


def test_small_classes_are_kept_whole_with_one_notice(caplog):
    dataset = dataset_of([9, 2, 6, 5])
    keep_shots(dataset, 6, 1)
    assert sizes_of(dataset.train_x) == [6, 2, 6, 5]
    assert sizes_of(dataset.val) == [4, 2, 4, 4]
    assert sizes_of(dataset.test) == [9, 2, 6, 5]
    (notice,) = caplog.messages
    assert notice.endswith("kept whole: c1 (2), c3 (5)")


def test_full_classes_get_no_notice(caplog):
    keep_shots(dataset_of([3, 4]), 3, 1)
    assert not caplog.messages


@pytest.mark.parametrize(("which", "expected"), [("base", {0: "c0", 1: "c1", 2: "c2"}), ("new", {0: "c3", 1: "c4"})])
def test_base_takes_the_odd_class_and_both_halves_count_from_zero(which, expected):
    dataset = dataset_of([1] * 5)
    keep_classes(dataset, which)
    for items in (dataset.train_x, dataset.val, dataset.test):
        assert {item.label: item.classname for item in items} == expected
