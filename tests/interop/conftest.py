import pytest

from checkouts import COOP, Checkout


@pytest.fixture(scope="session")
def coop(tmp_path_factory):
    return Checkout(COOP, tmp_path_factory.mktemp("coop"))
