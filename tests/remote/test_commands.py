import socket
import stat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fed import UserError
from fed.cli.main import main
from fed.federation.messages import Message
from fed.remote.credentials import ServerKeys, SiteKey
from fed.remote.replies import check_description, check_scores
from fed.remote.wire import pack, unpack

JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@pytest.fixture
def keys(tmp_path):
    main(["keys", str(tmp_path / "keys"), "north", "São Paulo", "--host", "127.0.0.1"])
    return tmp_path / "keys"


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}


def test_keys_are_private_and_adding_a_site_changes_no_other(keys):
    before = contents(keys)
    main(["keys", str(keys), "north", "south"])
    after = contents(keys)
    assert before.items() < after.items()
    assert after.keys() - before.keys() == {"allowed/south.pub", "to-send/south.key"}
    assert [stat.S_IMODE(file.stat().st_mode) for file in keys.rglob("*.key")] == [0o600] * 4


@pytest.mark.parametrize("name", ["server.key", "server.crt", "to-send/east.key"])
def test_keys_replaces_a_file_in_its_way_only_with_overwrite(tmp_path, refusal, name):
    (file := tmp_path / "tls" / name).parent.mkdir(parents=True)
    file.write_text("theirs")
    words = ["keys", str(tmp_path / "tls"), "east", "--host", "localhost"]
    assert "--overwrite" in refusal(main, words)
    assert contents(tmp_path / "tls") == {name: b"theirs"}
    main([*words, "--overwrite"])
    assert SiteKey.read(tmp_path / "tls/to-send/east.key").certificate == (tmp_path / "tls/server.crt").read_text()
    assert stat.S_IMODE((tmp_path / "tls/server.key").stat().st_mode) == 0o600


def test_overwrite_keeps_keys_that_fit_and_a_new_certificate_reaches_every_site(keys):
    before = contents(keys)
    main(["keys", str(keys), "north", "--host", "127.0.0.1", "--overwrite"])
    assert contents(keys) == before
    main(["keys", str(keys), "north", "--host", "localhost", "--overwrite"])
    assert ServerKeys(keys).hosts() == ["localhost", "127.0.0.1"]
    held = [SiteKey.read(file).certificate for file in keys.glob("to-send/*")]
    assert held == [(keys / "server.crt").read_text()] * 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["../up"], "cannot name a site"),
        (["North"], "differ only in case"),
        (["south", "--host", "127.0.0.2"], "does not name 127.0.0.2"),
        (["south", "--host", "127.0.0.1:9092"], "with no port"),
    ],
)
def test_bad_keys_are_refused_and_nothing_is_written(keys, refusal, words, cause):
    before = contents(keys)
    assert cause in refusal(main, ["keys", str(keys), *words])
    assert contents(keys) == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "or else --insecure"),
        ("--insecure", "--sites go together"),
        ("--keys KEYS --insecure", "or else --insecure"),
        ("--keys KEYS/allowed", "holds no keys of a server"),
        ("--keys KEYS --quorum 2", "--quorum is 2"),
        ("--keys KEYS --deadline nan", "--deadline: it is nan"),
        ("--keys KEYS PROTOCOL BRFL", "only in a simulation"),
        ("--keys KEYS --trainer CoOp", "all images in one place"),
        ("--keys KEYS --trainer FedOTP TTA.METHODS TPT", "needs a single prompt"),
        ("--keys KEYS --trainer pFedMoAP FED.DP_CLIP 1", "the server of pFedMoAP reads each"),
        ("--keys KEYS DATASET.CLASS_NAMES words.csv", "set it there"),
        ("--keys KEYS FED.DP_CLIP 1 FED.DP_NOISE 1 FED.VALIDATE_EVERY 1", "would not cover validation"),
        (f"--keys KEYS --classes a,{'b' * 1001}", "--classes cannot be sent"),
        ("--keys KEYS", "cannot listen on 127.0.0.1"),
    ],
)
def test_a_server_refuses_before_it_waits_for_anyone(keys, backbone, tmp_path, refusal, words, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = ["--trainer", "PromptFL", "--backbone", backbone, "--output-dir", tmp_path / "run"]
        usual += ["--listen", "127.0.0.1", "--port", taken.getsockname()[1]]
        assert cause in refusal(main, ["server", *map(str, usual), *words.replace("KEYS", str(keys)).split()])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "or else --insecure"),
        ("--insecure", "--name go together"),
        ("--key KEYS/server.key", "give the file that `fedprompt keys` made"),
        ("--key KEYS/absent.key", "is missing"),
        ("--key KEYS/to-send/north.key --server https://127.0.0.1", "write HOST:PORT"),
        ("--key KEYS/to-send/north.key --data KEYS/absent", "there is no folder"),
        ("--key KEYS/to-send/north.key FED.ROUNDS 3", "the server's to set"),
        ("--key KEYS/to-send/north.key --trainer Tally,Taly", "unknown trainer"),
        ("--key KEYS/to-send/north.key --preset cpu", "only with --dry-run"),
        ("--dry-run --update KEYS", "drop --update"),
    ],
)
def test_a_site_refuses_before_it_connects(keys, images, tmp_path, refusal, monkeypatch, words, cause):
    monkeypatch.setattr("fed.remote.launch.Node", None)
    usual = ["--server", "127.0.0.1", "--data", str(images), "--output-dir", str(tmp_path / "run")]
    assert cause in refusal(main, ["site", *usual, *words.replace("KEYS", str(keys)).split()])


@given(st.dictionaries(st.text(), JSON, max_size=3), st.sampled_from([torch.float32, torch.bfloat16, torch.int64]))
def test_a_message_survives_the_wire(values, dtype):
    tensors = {"values": torch.arange(6).view(2, 3).T.to(dtype), "count": torch.tensor(3)}
    found = unpack(pack(Message(tensors, values)))
    assert found.values == values
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0)


@given(st.integers(0, 60), st.binary(max_size=20))
def test_a_message_that_is_cut_short_is_no_message(length, rest):
    with pytest.raises(UserError, match="not a message"):
        unpack(pack(Message({"ctx": torch.ones(9)}))[:length] + rest)


@given(JSON)
def test_a_malformed_reply_is_refused_with_a_reason(value):
    with pytest.raises(UserError, match="its classes"):
        check_description(Message(values={"classes": value, "examples": value}))
    with pytest.raises(UserError, match="not counts"):
        check_scores(Message(values={"row": value}), ["row"])
