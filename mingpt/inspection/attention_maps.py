"""A block's attention as a labelled picture, for TensorBoard.

It is drawn during training, so it uses Pillow: matplotlib would take as long as many steps.
"""

import math
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

CELL, MARGIN, TITLE = 12, 84, 24  # in pixels
HEADS_PER_ROW = 4
LABEL_CHARACTERS = 8


def draw_attention(weights: Tensor, tokens: list[str]) -> NDArray[np.uint8]:
    """[H, T, T] becomes a grey picture. Each row is scaled to its peak, which is black."""
    maps = weights.float().cpu().nan_to_num()
    shades = (255 - 255 * maps / maps.amax(dim=-1, keepdim=True).clamp(min=1e-9)).byte().numpy()
    frame, side = _frame(tuple(tokens)), CELL * len(tokens)
    columns = min(len(shades), HEADS_PER_ROW)
    size = columns * frame.width, math.ceil(len(shades) / columns) * frame.height
    picture = Image.new("L", size, "white")
    for head, shade in enumerate(shades):
        left, top = head % columns * frame.width, head // columns * frame.height
        picture.paste(frame, (left, top))
        cells = Image.fromarray(shade).resize((side, side), Image.Resampling.NEAREST)
        picture.paste(cells, (left + MARGIN, top + TITLE))
        ImageDraw.Draw(picture).text((left + MARGIN, top + 4), f"head {head}", font=_font(14))
    return np.asarray(picture)


@lru_cache(maxsize=1)
def _frame(tokens: tuple[str, ...]) -> Image.Image:
    """The labels around one head's map."""
    side = CELL * len(tokens)
    labels = Image.new("L", (MARGIN, side), "white")
    for position, token in enumerate(tokens):
        text = f"{''.join(filter(_has_glyph, token[:LABEL_CHARACTERS]))} {position:2}"
        ImageDraw.Draw(labels).text(
            (MARGIN - 4, CELL * position), text, font=_font(10), anchor="ra"
        )
    frame = Image.new("L", (MARGIN + max(side, 60) + CELL, TITLE + side + MARGIN), "white")
    frame.paste(labels, (0, TITLE))
    frame.paste(labels.rotate(90, expand=True), (MARGIN, TITLE + side))
    pen = ImageDraw.Draw(frame)
    pen.rectangle((MARGIN - 1, TITLE - 1, MARGIN + side, TITLE + side), outline="grey")
    pen.text((MARGIN - 36, 8), "query", font=_font(10))
    pen.text((MARGIN - 24, TITLE + side + 6), "key", font=_font(10))
    return frame


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    spec = find_spec("matplotlib")  # it ships the font
    assert spec and spec.origin
    file = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSansMono.ttf"
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)


def _has_glyph(character: str) -> bool:
    own, missing = (bytes(_font(10).getmask(each)) for each in (character, "\U0010ffff"))
    return own != missing
