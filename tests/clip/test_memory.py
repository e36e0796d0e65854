import pytest
import torch

from fed import UserError
from fed.clip.memory import MemoryBudget


def test_a_budget_halves_until_the_work_fits_and_then_gives_up_clearly():
    budget, tried = MemoryBudget(torch.device("cpu"), 1), []

    def work(most):
        tried.append(budget.count(1e7, at_most=64))
        if tried[-1] > most:
            raise torch.OutOfMemoryError
        return tried[-1]

    assert budget.retrying(lambda: work(10)) == 8
    assert tried == [64, 32, 16, 8]
    with pytest.raises(UserError, match="out of memory even with the smallest chunks"):
        budget.retrying(lambda: work(0))
