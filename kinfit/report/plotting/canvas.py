"""A figure with a fixed layout, in inches from its top left corner.

Matplotlib's layout engines, legends and colour bars each render or measure the figure again, which
takes longer than fitting a small study.
"""

import warnings
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import BboxImage, imsave
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Bbox, TransformedBbox
from numpy.typing import ArrayLike

from kinfit.report.formatting import replace_minus_sign
from kinfit.type_aliases import NumericArray

# Lengths in inches.
FIGURE_WIDTH = 12.0
SIDE_MARGIN, TOP_MARGIN = 0.2, 0.12
PLOT_HEIGHT, PLOT_GAP = 3.3, 0.45
LEGEND_OFFSET, LEGEND_LINE_HEIGHT = 0.6, 0.2  # The offset is from the top of a plot's heading.
_PLOT_HEADING_HEIGHT = 0.38
_Y_LABEL_WIDTH, _X_LABEL_HEIGHT = 0.8, 0.5

TEXT_COLOR, MUTED_COLOR, AXIS_COLOR, AIF_COLOR = "#1b2430", "#5d6878", "#c9cfd8", "#c8323c"
# The Okabe-Ito palette: distinguishable with colour-vision deficiency and on a dark image.
PALETTE = ("#2f9bdc", "#e69f00", "#009e73", "#cc79a7", "#d55e00")

_DPI = 125
_FONT = "DejaVu Sans"  # Bundled with Matplotlib, so text metrics are the same on every system.
_MAX_NAME_LENGTH, _NAME_SUFFIX_LENGTH = 40, 8
_MIN_TICK_INTERVALS, _MAX_TICK_INTERVALS = 2, 6
# Letter, super- or subscript, and the script's vertical offset. Mathtext is slow to initialise.
_SYMBOLS = {
    "ktrans": ("K", "trans", 0.065),
    "ps": ("PS", "", 0.0),
    "fp": ("F", "p", -0.035),
    "tau_i": ("\N{GREEK SMALL LETTER TAU}", "i", -0.035),
    "transit_time": ("T", "c", -0.035),
    **{name: (name[0], name[1:], -0.035) for name in ("ve", "vp", "kep")},
}

type LegendEntries = Sequence[tuple[str, str]]  # (label, colour)


class Box(NamedTuple):
    """A rectangle in inches; y increases downwards."""

    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    def split_columns(self, count: int, gap: float) -> list[Box]:
        """Return `count` boxes of equal width, `gap` inches apart."""
        width = (self.width - gap * (count - 1)) / count
        return [
            self._replace(left=self.left + index * (width + gap), width=width)
            for index in range(count)
        ]

    def exclude_heading(self) -> Box:
        """Return the part of a plot's box below its heading."""
        return self._replace(
            top=self.top + _PLOT_HEADING_HEIGHT, height=self.height - _PLOT_HEADING_HEIGHT
        )


def create_row_box(top: float, height: float) -> Box:
    """Return a box that spans the figure between its side margins."""
    return Box(SIDE_MARGIN, top, FIGURE_WIDTH - 2 * SIDE_MARGIN, height)


class FigureCanvas:
    """Drawing operations on `figure`, which is `FIGURE_WIDTH` by `height` inches."""

    def __init__(self, height: float) -> None:
        self.height = height
        self.figure = Figure((FIGURE_WIDTH, height), _DPI, facecolor="white")
        self.figure.set_layout_engine("none")
        self._transform = Affine2D().scale(1, -1).translate(0, height) + self.figure.dpi_scale_trans

    def add_artist(self, artist: Artist) -> None:
        """Add an `artist` whose coordinates are in inches from the top left corner."""
        artist.set_transform(self._transform)
        self.figure.add_artist(artist)

    def draw_text(self, x: float, y: float, text: str, size: float = 10, **style: Any) -> None:
        """Draw `text` on the baseline `y`, literally: a ``$`` does not start Mathtext."""
        style = {
            "color": TEXT_COLOR,
            "family": _FONT,
            "parse_math": False,
            "usetex": False,
            **style,
        }
        self.figure.text(x, y, text, size=size, transform=self._transform, **style)

    def fill_box(self, box: Box, color: str) -> None:
        self.add_artist(
            Rectangle(box[:2], box.width, box.height, color=color, linewidth=0, zorder=-1)
        )

    def draw_line(self, x: ArrayLike, y: ArrayLike, color: str, width: float = 1.0) -> None:
        self.add_artist(Line2D(x, y, color=color, linewidth=width, solid_capstyle="butt"))

    def draw_image(self, box: Box, rgba: NumericArray) -> None:
        """Stretch `rgba`, shape (rows, columns, 4), over `box` without interpolation."""
        corners = Bbox.from_extents(box.left, box.top, box.right, box.bottom)
        bounds = TransformedBbox(corners, self._transform)
        image = BboxImage(bounds, interpolation="nearest", origin="upper")
        image.set_data(rgba)
        self.figure.add_artist(image)

    def draw_heading(self, box: Box, title: str, subtitle: str = "") -> None:
        """Draw `title` at the left and `subtitle` at the right. A parameter name is typeset."""
        x, y = box.left, box.top + 0.2
        if title in _SYMBOLS:
            letter, script, offset = _SYMBOLS[title]
            self.draw_text(x, y, letter, 13, style="italic")
            self.draw_text(x + (0.14 if offset > 0 else 0.1), y - offset, script, 9.5)
        else:
            self.draw_text(x, y, title, 12.5)
        if subtitle:
            self.draw_text(box.right, y, subtitle, 9.5, color=MUTED_COLOR, ha="right")

    def draw_tick_labels(self, box: Box, low: float, high: float) -> None:
        """Label the lower edge of `box` with `low`, the midpoint and `high`."""
        centre = box.left + box.width / 2
        ticks = (
            (low, box.left, "left"),
            ((low + high) / 2, centre, "center"),
            (high, box.right, "right"),
        )
        for value, x, alignment in ticks:
            digits = np.format_float_positional(value + 0.0, 6, fractional=False, trim="-")
            label = replace_minus_sign(digits)
            self.draw_text(x, box.bottom + 0.18, label, 9, color=MUTED_COLOR, ha=alignment)
        self.draw_line([centre, centre], [box.bottom, box.bottom + 0.04], MUTED_COLOR, 0.8)

    def draw_legend(self, right: float, top: float, entries: LegendEntries) -> None:
        """Draw `entries` as a right-aligned column whose first baseline is at `top`."""
        for index, (label, color) in enumerate(entries):
            y = top + index * LEGEND_LINE_HEIGHT
            self.fill_box(Box(right - 0.16, y - 0.095, 0.16, 0.1), color)
            self.draw_text(right - 0.23, y, truncate_name(label), 9, ha="right")

    def add_axes(self, box: Box, x_label: str | None, y_label: str) -> Axes:
        """Add axes that fit in `box` with their labels. If `x_label` is None, x has no ticks."""
        x_label_height = 0.0 if x_label is None else _X_LABEL_HEIGHT
        left, bottom = box.left + _Y_LABEL_WIDTH, self.height - box.bottom + x_label_height
        width, height = box.width - _Y_LABEL_WIDTH, box.height - x_label_height
        axes = self.figure.add_axes(
            (left / FIGURE_WIDTH, bottom / self.height, width / FIGURE_WIDTH, height / self.height)
        )
        axes.patch.set_visible(False)  # Legends are drawn behind the axes.
        axes.tick_params(
            labelsize=9, labelcolor=MUTED_COLOR, color=AXIS_COLOR, length=3, labelfontfamily=_FONT
        )
        for side, spine in axes.spines.items():
            spine.set(color=AXIS_COLOR, visible=side in ("bottom", "left"))
        # One tick interval per inch along x, and two along y.
        for axis, label, length in (axes.xaxis, x_label, width), (axes.yaxis, y_label, 2 * height):
            interval_count = max(_MIN_TICK_INTERVALS, min(round(length), _MAX_TICK_INTERVALS))
            locator = MaxNLocator(interval_count, steps=[1, 2, 5, 10])
            axis.set_major_locator(NullLocator() if label is None else locator)
            axis.set_label_coords(0, 0)  # Disables automatic label positioning, which is slow.
        axes.set_title("", y=1)  # Disables automatic title positioning.
        if x_label:
            x = left + width / 2
            self.draw_text(x, box.bottom - 0.06, x_label, 9.5, color=MUTED_COLOR, ha="center")
        y = box.top + height / 2
        self.draw_text(
            box.left, y, y_label, 9.5, color=MUTED_COLOR, rotation=90, ha="left", va="center"
        )
        return axes


def truncate_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Collapse whitespace, and elide the middle of a `name` longer than `max_length`."""
    name = " ".join(name.split())
    if len(name) <= max_length:
        return name
    return f"{name[: max_length - _NAME_SUFFIX_LENGTH - 1]}…{name[-_NAME_SUFFIX_LENGTH:]}"


def render_png(figure: Figure) -> bytes:
    """Render `figure` in one pass and encode it as PNG."""
    return encode_png(rasterize_figure(figure))


def rasterize_figure(figure: Figure) -> NumericArray:
    """Return the RGBA bytes of `figure`, shape (rows, columns, 4)."""
    canvas: Any = FigureCanvasAgg(figure)
    # Hinting takes a quarter of the time to draw text, and gains little at this resolution.
    with warnings.catch_warnings(), rc_context({"text.hinting": "no_hinting"}):
        # Glyphs that the font lacks are drawn as boxes; the HTML tables show the full name.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def encode_png(rgba: NumericArray) -> bytes:
    """Encode at the fastest compression level. This releases the GIL, unlike drawing."""
    buffer = BytesIO()
    imsave(buffer, rgba, format="png", origin="upper", dpi=_DPI, pil_kwargs={"compress_level": 1})
    return buffer.getvalue()
