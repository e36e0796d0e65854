"""No command destroys a file that it did not write, or that was edited since."""

import pytest

from fed.remote.credentials import ServerKeys
from fed.utils.errors import UserError
from fed.utils.output import Output


def test_only_our_own_unedited_output_is_replaced(tmp_path):
    file = tmp_path / "labels.txt"
    for text in ("cat", "dog"):
        Output(file, "text").write(text)
    assert file.read_text() == "dog\n"
    file.write_text("fox\n")
    for act in (Output.check, lambda output: output.write("dog")):
        with pytest.raises(UserError, match="--overwrite"):
            act(Output(file, "text"))
    assert file.read_text() == "fox\n"
    Output(file, "text", overwrite=True).write("owl")
    assert file.read_text() == "owl\n"


@pytest.mark.parametrize("name", ["server.key", "to-send/east.key"])
def test_keys_leaves_another_programs_key_alone(tmp_path, name):
    (file := tmp_path / "tls" / name).parent.mkdir(parents=True)
    file.write_text("theirs")
    with pytest.raises(UserError, match="exists already"):
        ServerKeys(tmp_path / "tls").make(["localhost"], ["east"])
    assert [one.read_text() for one in (tmp_path / "tls").rglob("*") if one.is_file()] == ["theirs"]
