"""Decoding image files as cameras, scanners and editors really write them, and knowing an image by its content."""

import contextlib
import functools
import hashlib
import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from torch import Tensor

from ssr2_vlc.data import DataError, Source

UNREAD_SUFFIXES = {  # of photos that Pillow cannot develop or decode
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw"),
    *(".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f", ".jxl", ".psd", ".exr", ".dcm", ".fits"),
}
MAX_PIXELS = 150_000_000  # as decoded, which for a large JPEG is a 64th of its size
MAX_JPEG_PIXELS = 400_000_000
KEPT_PIXELS = 8_000_000  # a larger image is shrunk as soon as it is decoded
DECODING_BYTES = 2**30  # that all threads' decoders hold together, unless one image alone needs more
DECODING = 2  # part of the keys of cached thumbnails and embeddings: raise it whenever a file's pixels change
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 31, 32)))  # the usual ranges of deep images


@functools.cache
def _prepare_pillow() -> list[str]:
    """The formats to try. EPS is not one, since it is a program."""
    pillow_heif.register_heif_opener()
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes, which are limited here, and of bad metadata
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS // 2)  # Pillow refuses twice this
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    # glibc lets a thread keep freed blocks of up to 64 MB. A large image in one block goes back to the system at once.
    Image.core.set_block_size(max(Image.core.get_block_size(), 2**30))
    Image.init()
    return [name for name in Image.ID if name != "EPS"]


class _MemoryBudget:
    """Bytes that threads borrow and give back. One that needs more than there are waits until it is alone."""

    def __init__(self) -> None:
        self.borrowed = 0
        self.changed = threading.Condition()

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: self.borrowed == 0 or self.borrowed + size <= DECODING_BYTES)
            self.borrowed += size
        try:
            yield
        finally:
            with self.changed:
                self.borrowed -= size
                self.changed.notify_all()


_BUDGET = _MemoryBudget()


def _bytes_to_decode(file: Image.Image, full_pixels: int) -> int:
    """PNG and JPEG decode straight into the image. The other decoders, and a progressive JPEG's, keep copies."""
    if file.format in ("JPEG", "MPO"):
        return 4 * file.width * file.height + 6 * full_pixels * bool(file.info.get("progressive"))
    return (4 if file.format == "PNG" else 16) * full_pixels


def _is_deep(file: Image.Image) -> bool:
    return file.mode[0] in "IF"


def _values(image: Image.Image, unsigned: bool) -> np.ndarray:
    values = np.asarray(image)
    return values.view(np.uint32) if unsigned and image.mode == "I" else values  # Pillow takes all 32-bit integers as signed


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The levels of a deep image, whose file seldom says how much of its range the camera used.

    White is the top of the smallest usual range that holds the image, or the image's own top if that would leave it dark.
    A few hot or dead pixels do not count.
    """
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        return 0.0, 1.0
    low, high = np.quantile(values, [0.001, 0.999], method="nearest")
    if high > low:
        values = values[(values >= low - (high - low) / 8) & (values <= high + (high - low) / 8)]
    low, high = values.min(), values.max()
    black = min(low, 0.0)
    white = next((white for white in _WHITES if white >= high), high)
    if black < 0 or high < white / 8:
        white = high
    return black, white if white > black else black + 1


def _eight_bits(file: Image.Image, sixteen_bit_colour: bool) -> Callable[[Image.Image], Image.Image]:
    """What takes any part of the loaded file to 8 bits a channel."""
    if not (_is_deep(file) or sixteen_bit_colour):
        return lambda part: part
    glimpse = file.resize((min(file.width, 1024), min(file.height, 1024)), Image.Resampling.NEAREST)
    if sixteen_bit_colour:  # Pillow has kept each value's high byte, which of 12 bits is at most 15
        high = np.quantile(np.asarray(glimpse)[..., :3], 0.999)
        gain = next((gain for gain in (64, 16, 4) if 0 < high < 256 / gain), 1)
        brighter = [min(255, value * gain + gain // 2) for value in range(256)]
        return lambda part: part.point(3 * brighter + list(range(256)) * (part.mode != "RGB"))

    unsigned = getattr(file, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    black, white = _black_and_white(_values(glimpse, unsigned))

    def scale(part: Image.Image) -> Image.Image:
        values = np.nan_to_num(_values(part, unsigned).astype(np.float64), nan=black).clip(black, white)
        return Image.fromarray(((values - black) * (255 / (white - black))).round().astype(np.uint8))

    return scale


@functools.lru_cache(32)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is absent, damaged or for another mode."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
        if profile:
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _rgb(part: Image.Image, profile: bytes | None) -> Image.Image:
    alpha = None
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(part.mode, "RGB")
    if part.has_transparency_data:
        part = part.convert("RGBA")
        alpha = part.getchannel("A")
    transform = _to_srgb(profile, mode)
    part = transform.apply(part.convert(mode)) if transform else part.convert("RGB")
    if alpha:
        part.putalpha(alpha)
        part = Image.alpha_composite(Image.new("RGBA", part.size, "white"), part).convert("RGB")
    return part


def _shrunk(file: Image.Image, convert: Callable[[Image.Image], Image.Image], at_least: int) -> Image.Image:
    """A large image is converted and shrunk in tiles, so that it is never copied whole."""
    pixels = file.width * file.height
    if pixels <= KEPT_PIXELS:
        return convert(file)
    factor = max(min(file.size) // at_least, math.ceil(math.sqrt(pixels / KEPT_PIXELS)))
    result = Image.new("RGB", (math.ceil(file.width / factor), math.ceil(file.height / factor)))
    side = factor * max(1, 512 // factor)
    for top in range(0, file.height, side):
        for left in range(0, file.width, side):
            tile = file.crop((left, top, min(left + side, file.width), min(top + side, file.height)))
            result.paste(convert(tile).reduce(factor), (left // factor, top // factor))
    return result


def _orientation(file: Image.Image) -> int:
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # bad metadata must not cost the photo, and Pillow raises many kinds for it
        return 1


def _developed(loaded: Image.Image, at_least: int, sixteen_bit_colour: bool = False) -> Image.Image:
    profile = loaded.info.get("icc_profile")
    eight_bits = _eight_bits(loaded, sixteen_bit_colour)
    image = _shrunk(loaded, lambda part: _rgb(eight_bits(part), profile if isinstance(profile, bytes) else None), at_least)
    turn = _UPRIGHT.get(_orientation(loaded))
    image.info = {}
    return image if turn is None else image.transpose(turn)


def _decode(stream: BinaryIO, at_least: int) -> Image.Image:
    with Image.open(stream, formats=_prepare_pillow()) as file:
        full_pixels = file.width * file.height
        file.draft(None, (at_least, at_least))
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        sixteen_bit_colour = file.mode in ("RGB", "RGBA") and bool(re.search(r"RGB[AX]?;16", str(file.tile[:1])))
        if file.format == "TIFF":  # loading one reads these further tables of metadata, and fails if they are bad
            for table in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop):
                file.getexif().pop(table, None)

        with _BUDGET.borrow(_bytes_to_decode(file, full_pixels)), contextlib.closing(file):
            file.load()
            return _developed(file, at_least, sixteen_bit_colour)


def _decode_file(path: str, at_least: int) -> Image.Image:
    try:
        with open(path, "rb") as stream:  # given a path, Pillow maps a plain TIFF into memory and scrambles a turned one
            return _decode(stream, at_least)
    except OSError as error:
        if "truncated" not in str(error):
            raise
        # A JPEG may lack nothing but its end marker. Then what is put before a new marker cannot change the picture.
        content = Path(path).read_bytes()
        if not content.startswith(b"\xff\xd8"):
            raise
        first, second = (_decode(io.BytesIO(content + filler + b"\xff\xd9"), at_least) for filler in (b"", b"\x5a\xc3" * 512))
        if first.tobytes() != second.tobytes():
            raise
        return first


def load_image(source: Source, at_least: int = 512) -> Image.Image:
    """Upright 8-bit sRGB, with transparency on white. A large image comes back smaller, keeping `at_least` pixels a side."""
    if not isinstance(source, str):
        return Image.fromarray(source).convert("RGB")
    try:
        return _decode_file(source, at_least)
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{source}: over the limit of {MAX_PIXELS:,} pixels ({MAX_JPEG_PIXELS:,} for a JPEG); shrink it"
        ) from error
    except Image.UnidentifiedImageError as error:
        raise DataError(f"{source}: unreadable (not an image); replace it") from error
    except Exception as error:  # a decoder can raise anything on damaged bytes
        reason = " ".join(str(error).split()) or type(error).__name__
        raise DataError(f"{source}: unreadable ({reason}); replace it") from error


def as_source(image: Image.Image) -> Source:
    """The pixels of an image in memory, made upright and 8-bit sRGB as a file's are."""
    return np.asarray(_developed(image, 512))


def content_hash(source: Source) -> str:
    if not isinstance(source, str):
        return hashlib.sha256(str(source.shape).encode() + source.tobytes()).hexdigest()[:32]
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class Images(NamedTuple):
    """All that training may know of a set of images."""

    sources: Sequence[Source]
    hashes: Sequence[str]
    labels: Tensor  # (N,), -1 where unlabelled
    junk: Tensor | None = None  # (N,): the photos that their owner has marked as junk
    originals: Tensor | None = None  # (N,): the row of the photo that each is a smaller or recompressed copy of, or its own
    thumbnails: Sequence[Tensor] = ()  # as copies.py makes them, where they are known already
