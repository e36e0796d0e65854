import pytest

from fed import UserError
from fed.remote.addresses import server_address


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("localhost", "localhost:9092"),
        ("127.0.0.1:80", "127.0.0.1:80"),
        ("[::1]", "[::1]:9092"),
        ("[::1]:65535", "[::1]:65535"),
    ],
)
def test_a_server_may_be_named_with_or_without_its_port(given, expected):
    assert server_address(given) == expected


@pytest.mark.parametrize(
    "given",
    [
        "",
        ":80",
        "::1",
        "localhost:0",
        "localhost:65536",
        "localhost:x",
        "localhost/a",
        "me@localhost",
        "a b",
        "a,b",
        "a:",
    ],
)
def test_anything_else_is_refused(given):
    with pytest.raises(UserError, match="write HOST:PORT"):
        server_address(given)
