"""Text as small images, in whichever installed font has its characters."""

import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, features


@lru_cache(2048)
def lettering(text: str, size: int) -> Image.Image:
    """A mask of one line of text. Its height depends on `size` alone."""
    font = ImageFont.truetype(font_for(text) or _default_font(), size)
    mask = Image.new("L", (round(font.getlength(text)), round(1.3 * size)))
    ImageDraw.Draw(mask).text((0, size), text, 255, font, anchor="ls")
    return mask


@lru_cache(2048)
def font_for(text: str) -> str | None:
    """A font file that draws `text` correctly, if this system has one."""
    if text.isascii():
        return _default_font()
    # Without Raqm, Pillow can neither join letters nor reorder them, as Hindi and Arabic need.
    kinds = {f(c) for c in text for f in (unicodedata.category, unicodedata.bidirectional)}
    if kinds & {"Mc", "Mn", "R", "AL"} and not features.check("raqm"):
        return None
    from matplotlib.ft2font import FT2Font

    for file in _fonts():
        with suppress(OSError, RuntimeError):  # a damaged font
            font = FT2Font(file)
            if font.scalable and all(font.get_char_index(ord(c)) for c in text):
                return file
    return None


@cache
def _fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    # macOS's font of last resort claims every character, and draws each as a square.
    return [_default_font(), *sorted(f for f in findSystemFonts() if "LastResort" not in f)]


@cache
def _default_font() -> str:
    """Matplotlib's font, found without the cost of importing Matplotlib."""
    package = find_spec("matplotlib")
    assert package is not None
    assert package.origin is not None
    return str(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")
