import os
from pathlib import Path

import pytest

from governor import ProtocolError
from governor.operations import file_read

TEXT = "région,amount\nnorth,10\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/sales.csv").write_text(TEXT, encoding="utf-8")
    (tmp_path / "data-private").mkdir()
    (tmp_path / "data-private/sales.csv").write_text("hunter2")
    return tmp_path / "data"


def test_any_path_that_stays_inside_is_read(root, call):
    (root / "latest.csv").symlink_to("deep/sales.csv")
    (root / "whole").symlink_to(root / "deep")
    Path("current").symlink_to(root)
    read = file_read("current")
    os.chdir(root / "deep")
    for path in (
        "deep/sales.csv",
        "./deep/../deep//sales.csv",
        "latest.csv",
        "whole/sales.csv",
        f"{root}/latest.csv",
    ):
        assert call(read, path=path) == {"status": "success", "data": TEXT}


def test_nothing_outside_is_read_or_shown_to_exist(root, failure):
    private = root.with_name("data-private")
    (root / "file").symlink_to(private / "sales.csv")
    (root / "folder").symlink_to(private)
    (root / "dangling").symlink_to(private / "none")
    for path in (
        "../data-private/sales.csv",
        "../none",
        f"{private}/sales.csv",
        "file",
        "folder/sales.csv",
        "dangling",
    ):
        said = failure(file_read(root), path=path)
        assert said.startswith("TOOL_CALL_INVALID")
        assert "is outside the folder" in said


def test_a_symlink_loop_cannot_escape_the_root(root):
    (root / "loop").symlink_to("loop")
    (root / "folder").symlink_to(root.with_name("data-private"))
    for path in ("loop", "loop/../folder/sales.csv", "none/../folder/sales.csv"):
        assert file_read(root)(path=path)["status"] == "error"


@pytest.mark.parametrize("swapped", ["deep", "deep/sales.csv"])
def test_a_link_made_after_the_check_is_not_followed(root, monkeypatch, swapped):
    read, realpath = file_read(root), os.path.realpath

    def then_swap(path, **options):
        found = realpath(path, **options)
        if found.endswith("sales.csv"):
            (root / swapped).rename(root / "moved")
            (root / swapped).symlink_to(root.with_name("data-private") / Path(swapped).relative_to("deep"))
        return found

    monkeypatch.setattr(os.path, "realpath", then_swap)
    assert "Cannot read" in read(path="deep/sales.csv")["error_message"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("deep", "is a folder"),
        ("", "is a folder"),
        ("pipe", "is a pipe"),
        ("none.csv", "No such file"),
        ("a\0b", "is not a path"),
        ("\ud800", "is not a path"),
        ("x" * 5000, "too long"),
    ],
    ids=lambda each: ascii(each[:20]),
)
def test_a_path_that_is_not_a_regular_file_is_refused(root, failure, path, words):
    os.mkfifo(root / "pipe")
    said = failure(file_read(root), path=path)
    assert words in said
    assert str(root) not in said


def test_the_size_limit(root):
    size = len(TEXT.encode())
    assert file_read(root, max_bytes=size)(path="deep/sales.csv")["data"] == TEXT
    assert file_read(root, max_bytes=size - 1)(path="deep/sales.csv")["code"] == "OUTPUT_INVALID"
    with (root / "huge").open("wb") as file:
        file.truncate(2**36)
    assert "larger than max_bytes, 1,000,000" in file_read(root)(path="huge")["error_message"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(root, encoding, newline):
    (root / "saved").write_text(TEXT, encoding=encoding, newline=newline)
    assert file_read(root)(path="saved")["data"] == TEXT


@pytest.mark.parametrize("text", ["", "7", "null", '{"a": 1}'])
def test_text_is_not_parsed(root, governor, text):
    (root / "saved").write_text(text)
    assert file_read(root)(path="saved")["data"] == text
    assert governor().wrap(file_read(root).as_tool()).invoke("saved") == text


def test_another_encoding_must_be_configured_and_is_never_guessed(root):
    (root / "old.csv").write_text(TEXT, encoding="cp1252")
    (root / "binary").write_bytes(b"PK\x03\x04\0\0")
    assert "not UTF-8 text. Save it as UTF-8, or give" in file_read(root)(path="old.csv")["error_message"]
    assert file_read(root, encoding="cp1252")(path="old.csv")["data"] == TEXT
    assert "is not text" in file_read(root)(path="binary")["error_message"]


def test_bad_settings_are_refused_immediately(root):
    for given in ("", None, "none", root / "deep/sales.csv"):
        with pytest.raises(ProtocolError, match="a folder that exists"):
            file_read(given)
    for encoding in ("ansii", "hex"):
        with pytest.raises(ProtocolError, match="not an encoding"):
            file_read(root, encoding=encoding)
