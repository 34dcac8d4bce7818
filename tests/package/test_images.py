"""Image files as cameras, scanners and editors really write them."""

import io
import random
import struct
import threading
import time

import numpy as np
import pytest
from helpers import paint, paint_classes, read_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from ssr2_vlc import data, system
from ssr2_vlc.inputs import copies, images

GREY = np.add.outer(np.linspace(0, 100, 64), np.linspace(0, 155, 96)).round().astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], 2)


def loaded(file, **options):
    return np.asarray(images.load_image(str(file), **options), dtype=float)


def error(file, expected):
    return np.abs(loaded(file) - np.atleast_3d(expected)).mean()


def encoded(pixels, kind, **options):
    images._prepare_pillow()
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()


def directory(entries):
    """A TIFF header and one table of (tag, type, count, four bytes)."""
    table = b"".join(struct.pack("<HHI", *entry[:3]) + entry[3].ljust(4, b"\0") for entry in sorted(entries))
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def plain_tiff(values, *more):
    """Uncompressed, in kinds that Pillow does not write."""
    height, width, channels = np.atleast_3d(values).shape
    numbers = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 1 + (channels > 1), 273: 512, 277: channels}
    numbers |= {278: height, 279: values.nbytes, 339: {"u": 1, "i": 2, "f": 3}[values.dtype.kind]}
    entries = [(tag, 4, 1, struct.pack("<I", number)) for tag, number in numbers.items()]
    return directory([*entries, *more]).ljust(512, b"\0") + values.tobytes()


BAD_TAGS = [
    (0x011A, 2, 3, b"72"),  # a resolution written as text
    (0x0128, 4, 1, b"\xff\xff\xff\x7f"),  # a unit too large for its type
    (0x8769, 4, 1, b"\xff\xff\xff\x7f"),  # a table that is not there
    (0xA005, 2, 2, b"x"),
]


@pytest.mark.parametrize("bad", BAD_TAGS)
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", "TIFF"])
def test_bad_metadata_costs_neither_the_photo_nor_its_orientation(kind, bad, tmp_path):
    sideways, tags = np.rot90(COLOUR).copy(), [(0x0112, 3, 1, b"\6"), bad]
    content = plain_tiff(sideways, *tags) if kind == "TIFF" else encoded(sideways, kind, exif=b"Exif\0\0" + directory(tags))
    (tmp_path / "x").write_bytes(content)
    assert error(tmp_path / "x", COLOUR) < 3


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG"])
def test_exif_that_is_no_exif(kind, tmp_path):
    (tmp_path / "x").write_bytes(encoded(COLOUR, kind, exif=b"Exif\0\0nothing of the kind"))
    assert error(tmp_path / "x", COLOUR) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["TIFF", "PNG", "HEIF"])
def test_every_orientation_as_pillow_turns_it(kind, orientation, tmp_path):
    reference = Image.fromarray(GREY)
    reference.getexif()[0x0112] = orientation
    (tmp_path / "x").write_bytes(encoded(GREY, kind, exif=reference.getexif().tobytes()))
    assert error(tmp_path / "x", np.asarray(ImageOps.exif_transpose(reference))) < 3


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("<f4", white) for white in (1e-4, 1, 1.3, 255, 4095, 65535)),
        *(("<u2", white) for white in (255, 1023, 4095, 16383, 65535)),
        *(("<i4", white) for white in (4095, 65535, 2**20, 2**31 - 1)),
        ("<u4", 2**32 - 1),
        ("<i2", 4095),
    ],
)
def test_deep_images_span_their_range(dtype, white, tmp_path):
    (tmp_path / "x.tif").write_bytes(plain_tiff((GREY / 255 * white).astype(dtype)))
    assert error(tmp_path / "x.tif", GREY) < 2.5


def test_negative_values_gaps_and_hot_pixels(tmp_path):
    values = (GREY / 127.5 - 1).astype("<f4")
    values[5, 5:9] = np.nan, np.inf, -9999, 60000
    (tmp_path / "x.tif").write_bytes(plain_tiff(values))
    assert error(tmp_path / "x.tif", GREY) < 3


@pytest.mark.parametrize(("white", "tolerance"), [(4095, 5), (65535, 1)])
def test_deep_colour(white, tolerance, tmp_path):
    (tmp_path / "x.tif").write_bytes(plain_tiff((COLOUR / 255 * white).astype("<u2")))
    assert error(tmp_path / "x.tif", COLOUR) < tolerance


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options, tmp_path):
    whole = encoded(COLOUR, "JPEG", **options)
    (tmp_path / "x.jpg").write_bytes(whole[:-2])
    assert error(tmp_path / "x.jpg", np.asarray(Image.open(io.BytesIO(whole)))) == 0
    (tmp_path / "x.jpg").write_bytes(whole[:-25])
    with pytest.raises(data.DataError, match="truncated"):
        loaded(tmp_path / "x.jpg")


def test_a_png_with_megabytes_of_metadata(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("history", "edited " * 10**6, zip=True)
    (tmp_path / "x.png").write_bytes(encoded(COLOUR, "PNG", pnginfo=info))
    assert error(tmp_path / "x.png", COLOUR) == 0


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("JPEG", "RGB"), ("TIFF", "RGB")])
def test_a_colour_profile_is_applied_and_a_damaged_one_passed_over(kind, mode, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    for profile, expected in [(red_for_blue, COLOUR[..., ::-1]), (srgb[:200], COLOUR)]:
        Image.fromarray(COLOUR).convert(mode).save(tmp_path / "x", kind, icc_profile=profile)
        assert error(tmp_path / "x", expected) < 3


def test_a_200_megapixel_jpeg_is_decoded_small(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "x.jpg")
    image = images.load_image(str(tmp_path / "x.jpg"))
    assert image.size == (2040, 1530) and image.getpixel((5, 5)) == (90, 90, 90)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_shrinking_in_tiles_gives_the_whole_image_shrunk(mode, tmp_path, monkeypatch):
    large = Image.fromarray(GREY).resize((1500, 1003))
    (Image.fromarray(np.asarray(large) * np.uint16(257)) if mode == "I;16" else large.convert(mode)).save(tmp_path / "x.png")
    monkeypatch.setattr(images, "KEPT_PIXELS", 10**6)
    np.testing.assert_array_equal(loaded(tmp_path / "x.png", at_least=200)[..., 0], np.asarray(large.reduce(5)))


def test_threads_decode_within_the_stated_memory(tmp_path, monkeypatch):
    Image.fromarray(COLOUR).save(tmp_path / "x.png")
    inside, counts, shrunk = set(), [], images._shrunk

    def lingering(*arguments):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        time.sleep(0.01)
        inside.remove(threading.get_ident())
        return shrunk(*arguments)

    monkeypatch.setattr(images, "_shrunk", lingering)
    monkeypatch.setattr(system, "workers", lambda: 16)
    for allowance, most in [(3 * 4 * GREY.size, 3), (10, 1)]:
        monkeypatch.setattr(images, "DECODING_BYTES", allowance)
        counts.clear()
        assert len(system.in_threads(images.load_image, [str(tmp_path / "x.png")] * 32, "")) == 32 and max(counts) <= most


@pytest.fixture(scope="module")
def samples():
    exif = b"Exif\0\0" + directory([(0x0112, 3, 1, b"\6"), (0x011A, 3, 1, b"\x48")])
    extras = {"exif": exif, "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    small = COLOUR[::4, ::4].copy()
    with_metadata = [encoded(small, kind, **extras) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF")]
    others = [encoded(small, kind) for kind in ("GIF", "BMP", "PPM")]
    return [*with_metadata, *others, plain_tiff(small[..., 0].astype("<f4")), plain_tiff(small.astype("<u2"))]


@settings(max_examples=400)
@given(
    st.integers(0, 10), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), max_size=6), st.sampled_from([1, 1, 0.99, 0.5])
)
def test_damaged_bytes_give_a_picture_or_a_named_skip(samples, tmp_path_factory, which, damage, kept):
    content = bytearray(samples[which])
    for place, value in damage:
        content[int(place**2 * (len(content) - 1))] = value  # headers and metadata come first, and get most of it
    file = tmp_path_factory.getbasetemp() / "damaged.jpg"
    file.write_bytes(content[: int(kept * len(content))])
    good, _, skipped = copies.readable([str(file)])
    if good:
        assert data.view(images.load_image(str(file)), 32, random.Random(1)).shape == (32, 32, 3)
    else:
        assert [path for path, reason in skipped if reason] == [str(file)]


def test_any_fault_of_a_decoder_skips_that_photo_alone(train, tmp_path, monkeypatch, capsys):
    paint_classes(tmp_path / "sorted", 2, 3)
    paint_classes(tmp_path / "inbox", 2, 3, seed=1)
    (tmp_path / "inbox/camera.HIF").write_bytes(encoded(COLOUR, "HEIF"))
    (tmp_path / "inbox/odd.bmp").write_bytes(encoded(COLOUR, "BMP"))
    for name in ("a.CR3", "b.CR3", "c.nef", "notes.txt"):
        (tmp_path / "inbox" / name).write_text("not read")
    monkeypatch.setattr("PIL.BmpImagePlugin.BmpImageFile.load", lambda self: 1 / 0)
    finished = train("vlc", data=["--labelled", tmp_path / "sorted", "--unlabelled", tmp_path / "inbox"], small=True)
    assert len(finished.predictions) == 7 and finished.predictions[0]["path"].endswith("camera.HIF")
    assert [row["path"] for row in read_csv(finished.folder / "skipped.csv")] == [str(tmp_path / "inbox/odd.bmp")]
    assert capsys.readouterr().err.count("passed over 3 .cr3, .nef files") == 1


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("P", "GIF"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("RGB", "WEBP"),
        ("RGB", "HEIF"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
    ],
)
def test_every_kind_of_file_loads_as_the_same_rgb(mode, kind, tmp_path):
    images._prepare_pillow()
    grey = Image.new("RGB", (64, 48), (102, 102, 102))
    (Image.new(mode, grey.size, 102 * 257) if mode == "I;16" else grey.convert(mode)).save(tmp_path / "x.jpg", kind)
    np.testing.assert_allclose(np.asarray(images.load_image(str(tmp_path / "x.jpg"))), np.asarray(grey, dtype=float), atol=3)


def test_exif_rotation_and_transparency(tmp_path):
    upright, exif = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "x.png", exif=exif)
    assert images.load_image(str(tmp_path / "x.png")).tobytes() == upright.tobytes()
    Image.new("RGBA", (4, 4)).save(tmp_path / "clear.png")
    assert images.load_image(str(tmp_path / "clear.png")).getpixel((0, 0)) == (255, 255, 255)


def test_cut_and_huge_files_are_refused_by_name(tmp_path, monkeypatch):
    file = paint(tmp_path / "cut.jpg", 0, np.random.default_rng(0))
    with monkeypatch.context() as patch, pytest.raises(data.DataError, match=r"cut\.jpg: over the limit of 100 pixels"):
        patch.setattr(images, "MAX_PIXELS", 100)
        images.load_image(str(file))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(data.DataError, match=r"cut\.jpg: unreadable"):
        images.load_image(str(file))
