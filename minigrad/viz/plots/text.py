"""Running text, with each token coloured by what a run did at its step."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...runs.arrays import RunArrays
from ...runs.recording import norms
from .common import MISSING, figure_of, pyplot, units_by_step, value_colours

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FONT, SIZE = "DejaVu Sans Mono", 12  # Matplotlib brings this font
COLUMNS = 72  # in a line
COLUMN, LINE = 0.105, 0.26  # in inches, as are the margins
SIDE, ABOVE, BELOW = 0.3, 0.5, 0.95
SIGNS = {"\n": "↵", "\t": "→"}


def coloured_text(
    run: RunArrays, tokens: Sequence[str], name: str, unit: int | None, row: int
) -> Figure:
    units = units_by_step(run, (run.grads if unit is None else run.values)[name], row)
    tokens = [str(token) for token in tokens]
    units = units[:, _steps(run, len(tokens), row)]
    if unit is None:
        numbers = norms(units.T)
        title, colours = f"norm of the loss's gradient by {name}", _norm_colours(numbers)
    elif isinstance(unit, int | np.integer) and -len(units) <= unit < len(units):
        numbers = units[unit]
        title, colours = f"unit {unit % len(units)} of {name}", value_colours(numbers)
    else:
        raise ValueError(
            f"unit picks one of {name!r}'s {len(units)} unit(s), from 0; got {unit!r}."
        )

    pale = 0.4 + 0.6 * colours["cmap"](np.arange(256))[:, :3]  # so that black text shows on it
    shades = pyplot().matplotlib.colors.ListedColormap(pale).with_extremes(bad=MISSING)
    scale = pyplot().cm.ScalarMappable(colours["norm"], shades)
    fills = scale.to_rgba(np.ma.masked_invalid(numbers))
    notes = [] if np.isfinite(numbers).all() else ["grey: padding, infinite or NaN"]
    if unit is None and (numbers == 0).any():
        fills[numbers == 0] = 1
        notes.append("white: exactly 0")
    figure = _paint(tokens, fills, f"{run.name}: {title}")
    width, height = figure.get_size_inches()
    bar = figure.add_axes((SIDE / width, (BELOW - 0.35) / height, 0.5, 0.13 / height))
    figure.colorbar(scale, cax=bar, orientation="horizontal", label="; ".join(notes))
    return figure_of(bar)


def _steps(run: RunArrays, count: int, row: int) -> list[int]:
    """The step of each token. The tokens of a padded row may leave the padding out."""
    choices = [list(range(run.steps[-1] + 1)), run.steps]  # a loop may count from 1
    has = f"this run has {len(run.steps)} steps"
    if run.real is not None and not run.real[:, row].all():
        choices.append(list(np.flatnonzero(run.real[:, row])))
        has += f", or {len(choices[-1])} without the padding of row {row}"
    for steps in choices:
        if len(steps) == count > 0:
            return steps
    raise ValueError(
        f"plot_text needs one token for each step: got {count} tokens, and {has}. "
        "Pass a string of characters, or a list of words."
    )


def _norm_colours(norms: np.ndarray) -> dict[str, Any]:
    """A log scale that spans whole powers of ten."""
    powers = np.log10(norms[np.isfinite(norms) & (norms > 0)])
    low, high = (np.floor(powers.min()), np.ceil(powers.max())) if powers.size else (0, 1)
    ends = 10.0 ** np.clip([min(low, high - 1), high], -323, 308)  # the range of float64
    return {"cmap": pyplot().get_cmap("YlOrBr"), "norm": pyplot().matplotlib.colors.LogNorm(*ends)}


def _paint(tokens: list[str], fills: np.ndarray, title: str) -> Figure:
    """A figure that is as tall as its text, whose axes count columns and lines."""
    from matplotlib.collections import PatchCollection

    shown = ["".join(map(_visible, token)) for token in tokens]
    widths = np.array([max(_columns(each), 1) for each in shown], float)
    if max(map(len, tokens)) > 1:
        widths += 1  # the space between words
    x, y = np.array(_wrap(tokens, widths)).T
    columns, lines = max(COLUMNS, (x + widths).max()), y[-1] + 1
    width, height = 2 * SIDE + columns * COLUMN, ABOVE + lines * LINE + BELOW
    figure = pyplot().figure(figsize=(width, height), layout="none")
    ax = figure.add_axes(
        (SIDE / width, BELOW / height, 1 - 2 * SIDE / width, lines * LINE / height)
    )
    ax.set(xlim=(0, columns), ylim=(lines, 0))
    ax.set_axis_off()

    boxes = [pyplot().Rectangle((a, b + 0.05), size, 0.9) for a, b, size in zip(x, y, widths)]
    ax.add_collection(PatchCollection(boxes, facecolors=fills, linewidths=0, antialiased=False))
    fonts, missing = _fonts(set(title).union(*shown))
    blanks = dict.fromkeys(map(ord, missing), "□")
    look = {"family": fonts, "size": SIZE, "parse_math": False, "usetex": False}
    ax.set_title(title.translate(blanks), loc="left", **look)
    for words, middle, line in zip(shown, x + widths / 2, y):
        ax.text(middle, line + 0.72, words.translate(blanks), color="black", ha="center", **look)
    return figure


def _visible(character: str) -> str:
    if unicodedata.category(character) == "Zs":
        return " "
    if character.isprintable():
        return character
    return SIGNS.get(character) or character.encode("unicode_escape").decode()


def _columns(words: str) -> int:
    """East Asian characters take two columns, and accents none."""
    letters = [each for each in words if not unicodedata.combining(each)]
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in letters)


def _wrap(tokens: list[str], widths: np.ndarray) -> list[tuple[float, int]]:
    """Each token's column and line. Letters stay together, if their word fits in a line."""
    is_letter = [len(each) == _columns(each) == 1 and not each.isspace() for each in tokens]
    rest = widths.copy()  # from each token to the end of its word
    for i in reversed(range(len(tokens) - 1)):
        if is_letter[i] and is_letter[i + 1]:
            rest[i] += rest[i + 1]
    places, column, line = [], 0.0, 0
    for i, token in enumerate(tokens):
        is_within_word = i > 0 and is_letter[i - 1] and is_letter[i]
        needed = widths[i] if is_within_word or rest[i] > COLUMNS else rest[i]
        if token.isspace():
            needed = 0  # it may hang over the end of the line
        if column and (column + needed > COLUMNS or tokens[i - 1].endswith("\n")):
            column, line = 0, line + 1
        places.append((column, line))
        column += widths[i]
    return places


def _fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Fonts that have these characters between them, and the characters that none has."""
    from matplotlib import font_manager

    families, missing = [], characters
    # Matplotlib's own list lacks the fonts that were installed after it first ran.
    paths = [font_manager.findfont(FONT), *sorted(font_manager.findSystemFonts())]
    for path in paths:
        with suppress(OSError, RuntimeError):  # it cannot use every font
            font = font_manager.get_font(path)
            found = {each for each in missing if font.get_char_index(ord(each))}
            if found and "LastResort" not in font.family_name:  # which has a box for everything
                if font.family_name not in font_manager.get_font_names():
                    font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = missing - found
        if not missing:
            return families, missing
    warnings.warn(
        f"No installed font has {' '.join(sorted(missing)[:10])}, so the plot shows boxes instead. "
        "Install one that does (`apt install fonts-noto-core fonts-noto-cjk` covers most).",
        stacklevel=5,
    )
    return families, missing
