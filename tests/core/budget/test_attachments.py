"""An attachment's tokens come from what can be known of it."""

import base64
import random
import zlib

import pytest
from langchain_core.messages import HumanMessage

from governor.budget import pdf
from governor.budget.attachments import UNKNOWN_FILE, Attachment, size_of
from governor_langchain.messages import as_data, uncounted_parts


def tokens(attachment, model="claude-sonnet-4-5"):
    found = size_of(attachment).tokens("", model)
    assert 0 < found.typical <= found.conservative <= found.bound
    return found


def make_pdf(plain=0, packed=0, padding=b""):
    objects = b"".join(b"%d 0 obj <</Type /Page /Parent 1 0 R>> endobj\n" % (n + 2) for n in range(plain))
    if packed:
        stream = zlib.compress(b"<</Type/Page/Parent 1 0 R>>" * packed + padding)
        objects += b"99 0 obj <</Type/ObjStm/Filter/FlateDecode>>\nstream\r\n%b\nendstream endobj\n" % stream
    return (
        b"%PDF-1.7\n%\xff\xfe\xfb\xff\n1 0 obj <</Type /Pages /PageMode /UseNone>> endobj\n"
        + objects
        + b"%%EOF"
    )


def encoded(content):
    return base64.b64encode(content).decode()


PDF = make_pdf(2)


@pytest.mark.parametrize(
    ("model", "full", "low"),
    [
        ("gpt-4o-mini-2024-07-18", 48_169, 2_833),
        ("openai/gpt-4o", 1_445, 85),
        ("gpt-5", 1_445, 85),
        ("gpt-4.1-nano", 3_779, 3_779),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 1_640, 1_640),
        ("claude-opus-4-7", 4_784, 4_784),
        ("gpt-5.4", 16_384, 16_384),
        ("unknown", 16_384, 16_384),
    ],
)
def test_an_images_bound(model, full, low):
    assert [tokens(Attachment("image", low_detail=each), model).bound for each in (False, True)] == [
        full,
        low,
    ]


@pytest.mark.parametrize(("plain", "packed"), [(3, 0), (0, 40), (2, 5)])
def test_pages_are_counted_inside_object_streams_too(plain, packed):
    assert pdf.count_pages(make_pdf(plain, packed, random.Random(0).randbytes(9_000))) == plain + packed


@pytest.mark.parametrize(
    "data",
    [
        PDF,
        encoded(PDF),
        base64.encodebytes(PDF).decode(),
        base64.urlsafe_b64encode(PDF).decode().rstrip("="),
        f"data:application/pdf;base64,{encoded(PDF)}",
    ],
    ids=["bytes", "base64", "wrapped", "url-safe", "data URL"],
)
def test_a_pdf_is_estimated_by_its_pages(data):
    one = tokens(Attachment("file", make_pdf(1)))
    assert tokens(Attachment("file", data)) == tuple(2 * each for each in one)
    assert tokens(Attachment("file", data), "gemini-2.5-flash").bound < one.bound < UNKNOWN_FILE.conservative


@pytest.mark.parametrize(
    "data",
    [
        None,
        "",
        "https://example.com/a.pdf",
        "not base64 é",
        7,
        b"PK\x03\x04",
        make_pdf(),
        make_pdf(1, 5)[:-40],
        make_pdf(1, 5).replace(b"\r\nx", b"\r\n?"),
    ],
    ids=["none", "empty", "remote", "text", "number", "zip", "no pages", "cut short", "encrypted"],
)
def test_a_file_that_cannot_be_read_gets_the_allowance(data):
    assert tokens(Attachment("file", data, "application/pdf")) == UNKNOWN_FILE


def test_the_work_on_a_pdf_is_bounded(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_INFLATED_BYTES", 100_000)
    assert [pdf.count_pages(make_pdf(0, 1, bytes(size))) for size in (90_000, 110_000)] == [1, None]
    assert pdf.count_pages(make_pdf(0, 1, bytes(60_000)) * 2) is None
    assert pdf.count_pages(PDF + b"/ObjStm " * (pdf.MAX_OBJECT_STREAMS + 1)) is None


def test_a_text_file_is_bounded_by_its_bytes():
    text = "Name, total\nAda, 40\n" * 50
    for data, mime_type in [
        (text.encode(), "text/csv"),
        (encoded(text.encode()), "application/json"),
        (text, "text/plain"),
    ]:
        assert tokens(Attachment("file", data, mime_type)).bound == len(text)


@pytest.mark.parametrize(
    ("kind", "mime_type", "bytes_a_second", "tokens_a_second"),
    [("audio", "mp3", 16_000, 32), ("audio", "wav", 32_000, 32), ("file", "video/mp4", 240_000, 300)],
)
def test_a_minute_of_audio_or_video(kind, mime_type, bytes_a_second, tokens_a_second):
    found = tokens(Attachment(kind, bytes(60 * bytes_a_second), mime_type))
    assert found.typical == pytest.approx(60 * tokens_a_second, rel=0.05)
    assert found.conservative > 60 * tokens_a_second


@pytest.mark.parametrize(
    ("block", "same_as"),
    [
        (
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}},
            Attachment("image", low_detail=True),
        ),
        (
            {"type": "image", "url": "https://example.com", "extras": {"detail": "low"}},
            Attachment("image", low_detail=True),
        ),
        ({"type": "image_url", "image_url": "https://example.com"}, Attachment("image")),
        ({"type": "media", "mime_type": "image/png", "data": b"x"}, Attachment("image")),
        ({"type": "file", "base64": encoded(PDF), "mime_type": "application/pdf"}, Attachment("file", PDF)),
        (
            {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{encoded(PDF)}"}},
            Attachment("file", PDF),
        ),
        ({"type": "document", "source": {"type": "base64", "data": encoded(PDF)}}, Attachment("file", PDF)),
        (
            {"type": "document", "document": {"format": "pdf", "source": {"bytes": PDF}}},
            Attachment("file", PDF),
        ),
        ({"document": {"format": "pdf", "source": {"bytes": PDF}}}, Attachment("file", PDF)),
        ({"image": {"format": "png", "source": {"bytes": b"x" * 999}}}, Attachment("image")),
        (
            {"type": "document", "source": {"type": "text", "data": "Word"}},
            Attachment("file", b"Word", "text/plain"),
        ),
        ({"type": "file", "file_id": "file-1"}, Attachment("file")),
        (
            {"type": "input_audio", "input_audio": {"data": encoded(bytes(9_000)), "format": "wav"}},
            Attachment("audio", bytes(9_000), "audio/wav"),
        ),
    ],
)
def test_langchains_blocks(block, same_as):
    message = HumanMessage([{"type": "text", "text": "Read this."}, block])
    [attachment], _ = uncounted_parts(message)
    assert size_of(attachment) == size_of(same_as)
    assert as_data(message)["content"][1].keys() == {"type", "hash"}
