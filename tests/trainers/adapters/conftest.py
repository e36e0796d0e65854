import pytest

from fed.testing.tiny import make_deployed, make_stream


@pytest.fixture
def model(clip):
    return make_deployed(clip)


@pytest.fixture
def stream(clip, images, tmp_path):
    return make_stream(clip, images, tmp_path)
