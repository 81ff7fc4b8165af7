"""Image files as people save them, and the URLs that they come from."""

import asyncio
import base64
import gzip
import io
import struct
import zlib

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from PIL import ExifTags, Image, ImageOps

from contracts.errors import RequestError
from serve_app.images import sources
from serve_app.images.decoding import decode
from stillup.images import image_urls
from tests.support.vision import data_url, file_of, picture

FILE = file_of(picture())
SIGNED = "/shot%281%29%2Ca.png?credential=me%40host%2Fkey%3A1&signature=a%2Bb%3D"


@pytest.mark.parametrize(
    ("mode", "colour", "form", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("I;16", 0x8000, "PNG", {}, (128, 128, 128)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("CMYK", (0, 255, 0, 0), "TIFF", {}, (255, 0, 255)),
    ],
)
def test_every_kind_of_colour_becomes_rgb(mode, colour, form, options, expected):
    decoded = decode(file_of(Image.new(mode, (9, 7), colour), form, **options))
    assert decoded.size == (9, 7) and decoded.getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Its top is on the left.
    sideways = picture().transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(decode(file_of(sideways, exif=exif)), picture())


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
def test_every_orientation_is_pillows(form):
    exif = Image.Exif()
    for exif[ExifTags.Base.Orientation] in range(1, 9):
        file = file_of(picture(), form, exif=exif)
        assert np.array_equal(decode(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_flaws_in_exif_spoil_no_picture(form):
    orientation, resolution_as_text = (274, 3, 1, b"\6"), (282, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    flawed = b"II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    for exif, size in (flawed, (48, 72)), (b"no tags at all", (72, 48)), (flawed[:6], (72, 48)):
        file = file_of(picture(), form, exif=b"Exif\0\0" + exif)
        [from_python] = image_urls({"image": Image.open(io.BytesIO(file))})
        assert decode(file).size == decode(sources.inline_file(from_python)).size == size


def with_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + zlib.crc32(header).to_bytes(4) + FILE[33:]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a file in any of PNG"),
        (b"<svg></svg>", "not a file in any of PNG"),
        (file_of(picture(), "EPS"), "not a file in any of PNG"),
        (FILE[:2000], "damaged"),
        (file_of(picture(), "JPEG")[:1500], "damaged"),
        (with_size(9000, 9000), "more than 67108864 pixels"),
        (with_size(60000, 60000), "more than 67108864 pixels"),
        (with_size(2**26, 1), "a side of more than 65536 pixels"),
        (with_size(1, 2**16 + 1), "a side of more than 65536 pixels"),
        (file_of(Image.new("F", (9, 7), 0.5), "TIFF"), "8 or 16 bits"),
        (file_of(Image.new("I", (9, 7), 2**15), "TIFF"), "8 or 16 bits"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_files_that_are_refused(file, message):
    with pytest.raises(RequestError, match=message):
        decode(file)


def test_data_urls_as_clients_write_them(monkeypatch):
    for header, data in [
        ("data:image/jpeg;base64", base64.encodebytes(FILE).replace(b"\n", b"\r\n")),
        ("DATA:;BASE64", base64.urlsafe_b64encode(FILE).rstrip(b"=")),
    ]:
        url = f"{header},{data.decode()}"
        assert sources.is_inline(url) and sources.inline_file(url) == FILE
    monkeypatch.setattr(sources, "MAX_BYTES", 100)
    for url, message in [
        ("data:image/png,abcd", "must start like"),
        ("data:;base64,é", "not valid base64"),
        (data_url(FILE), "larger than"),
    ]:
        with pytest.raises(RequestError, match=message):
            sources.inline_file(url)


def fetched(path, hosts=("127.0.0.1",), scheme="http"):
    """The file or the refusal, and the paths that a server of the test's own was asked for."""
    asked = []

    async def answer(request):
        asked.append(request.raw_path)
        redirects = {"/moved": "/image", "/loop": "/loop", "/signed": SIGNED}
        # This is the same server, under a name that isn't listed.
        redirects["/away"] = f"http://localhost:{request.url.port}/image"
        if request.path in redirects:
            return web.Response(status=302, headers={"location": redirects[request.path]})
        if request.path == "/slow":
            await asyncio.sleep(60)
        if request.path == "/swelling":
            body = gzip.compress(bytes(10 * len(FILE)))
            return web.Response(body=body, headers={"content-encoding": "gzip"})
        files = {"/image": FILE, "/large": FILE * 10}
        return web.Response(
            body=files.get(request.path), status=200 if request.path in files else 404
        )

    async def fetch():
        app = web.Application()
        app.router.add_get("/{path}", answer)
        async with LoopbackServer(app, host="127.0.0.1") as server:
            try:
                return await sources.fetch(f"{scheme}://127.0.0.1:{server.port}{path}", hosts)
            except RequestError as error:
                return error.message

    return asyncio.run(fetch()), asked


def test_only_listed_hosts_are_asked():
    assert fetched("/moved") == (FILE, ["/moved", "/image"])
    refusal, asked = fetched("/image", hosts=())
    assert "not in this server's --allowed-media-domains" in refusal and not asked
    refusal, asked = fetched("/away")
    assert "the host localhost is not in" in refusal and asked == ["/away"]
    refusal, asked = fetched("/image", scheme="file")
    assert "must start with data:" in refusal and not asked


def test_a_signed_url_is_asked_for_as_it_was_written():
    assert fetched(SIGNED)[1] == [SIGNED]
    assert fetched("/signed")[1] == ["/signed", SIGNED]
    assert fetched("/café 1.png?a b#c", scheme="HTTP")[1] == ["/caf%C3%A9%201.png?a%20b"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirected more than 5 times"),
        ("/large", "larger than"),
        ("/swelling", "larger than"),
        ("/slow", "did not arrive within"),
    ],
)
def test_fetching_has_limits(monkeypatch, path, message):
    monkeypatch.setattr(sources, "MAX_BYTES", 2 * len(FILE))
    if path == "/slow":
        monkeypatch.setattr(sources, "FETCH_SECONDS", 0.1)
    assert message in fetched(path)[0]
