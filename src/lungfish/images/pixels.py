"""From an image file as people have them to upright RGB pixels. Import it only where the extra is installed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from lungfish.images.errors import BadImageError

MAX_PIXELS = 2**26  # 8192 by 8192. Decoding takes up to 12 bytes for each.
MAX_SIDE = 65_535  # Scaling takes memory for each pixel of a side, however thin the image.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

Image.MAX_IMAGE_PIXELS = None  # The limits here are lower, and their error tells the size.
# An editor's history in a PNG can pass Pillow's limit for one piece of metadata. Its limit for all is needlessly high.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 16 * 2**20


def upright_size(file: bytes) -> tuple[int, int]:
    """Reads only the header."""
    with _opened(file) as image:
        return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def decode(file: bytes) -> None:
    """Raises BadImageError for damage that the header does not show."""
    with _opened(file) as image:
        _in_rgb(image).load()


def scaled(file: bytes, size: tuple[int, int], resample: str) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(file) as image:
        return _scaled(image, size, resample)


def shrunk(file: bytes, size: tuple[int, int], resample: str) -> bytes:
    """The same as a file. A photo becomes a JPEG, which is a fifth of the bytes."""
    smaller = BytesIO()
    with _opened(file) as image:
        if image.format not in ("PNG", "GIF"):
            image.draft(None, (max(size), max(size)))  # JPEG's decoder can halve it, for a quarter of the work.
            _scaled(image, size, resample).save(smaller, "JPEG", quality=95, subsampling=0)
        else:
            _scaled(image, size, resample).save(smaller, "PNG", compress_level=1)
    return smaller.getvalue()


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise BadImageError(
                    f"it is {image.width} by {image.height} pixels, past the limit of {MAX_PIXELS} in all "
                    f"and {MAX_SIDE} on a side"
                )
            yield image
    except UnidentifiedImageError:
        raise BadImageError("it is damaged, or is not a PNG, JPEG, WebP or GIF file") from None
    except (BadImageError, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many kinds.
        raise BadImageError("it is damaged or cut short") from None


def _orientation(image: Image.Image) -> int | None:
    with suppress(Exception):  # Damaged metadata does not spoil the pixels.
        # A PNG's own method decodes all of the file, in case there is metadata after the pixels.
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return None


def _scaled(image: Image.Image, size: tuple[int, int], resample: str) -> Image.Image:
    turn = _TO_UPRIGHT.get(_orientation(image) or 1)
    image = _in_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
    result = image.resize(size, Image.Resampling[resample.upper()])
    result.info = {}  # Or a file that is written from it could be turned again.
    return result


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8.
        return image.point(lambda level: level / 257 + 0.5).convert("L").convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # On white, as a viewer shows it. Under what is transparent there is mostly black, like the text.
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
