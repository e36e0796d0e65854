import pytest

from fed.utils.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_files_only_accent_may_be_in_its_last_line(tmp_path, encoding):
    text = "".join(f"images/{number}.jpg,dog\n" for number in range(20_000)) + "images/last.jpg,café crème\n"
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "table.csv", "the table") == text
