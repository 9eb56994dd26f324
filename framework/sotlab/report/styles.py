"""Each tracker's name, colour and line style, which stay the same across a set of figures."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest
from typing import Any

from sotlab.evaluation.scoreboard import Scoreboard
from sotlab.evaluation.tuning import MAX_HIGHLIGHTED_TRACKERS, list_user_labels
from sotlab.report.summary import append_caveat, get_sorted_totals

# Red is followed by five colours of Okabe and Ito's palette, which suits most colour-blind readers.
COLOURS = "#e4002b #0072b2 #009e73 #e69f00 #cc79a7 #56b4e9 #7b3fb8 #8c564b #a3a300 #707070".split()  # noqa: SIM905
DASH_PATTERNS = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 1.5), (3, 1, 1, 1, 1, 1))
MARKERS = ("o", "s", "^", "D", "v", "P")
GREY = "#c8c8c8"
MAX_LEGEND_ENTRIES = 30


@dataclass(frozen=True)
class TrackerStyle:
    """How a tracker is drawn. `legend` is its `name` with any caveat. Without an `index`, it is grey."""

    name: str
    legend: str
    index: int | None
    is_highlighted: bool = False
    label: str = ""

    @property
    def colour(self) -> str:
        return GREY if self.index is None else COLOURS[self.index % len(COLOURS)]

    @property
    def bgr(self) -> tuple[int, ...]:
        return tuple(bytes.fromhex(self.colour[1:])[::-1])

    @property
    def dash_pattern(self) -> tuple[float, ...]:
        return DASH_PATTERNS[(self.index or 0) // len(COLOURS) % len(DASH_PATTERNS)]

    @property
    def marker(self) -> str:
        return MARKERS[(self.index or 0) // len(COLOURS) % len(MARKERS)]

    @property
    def line_options(self) -> dict[str, Any]:
        """Matplotlib's line properties. A highlighted tracker is thick and on top."""
        width, layer = (2.3, 4) if self.is_highlighted else (0.7, 2) if self.index is None else (1.15, 3)
        dashes = (0, self.dash_pattern) if self.dash_pattern else "-"
        return {"color": self.colour, "linestyle": dashes, "linewidth": width, "zorder": layer}


type Styles = dict[str, TrackerStyle]  # by the label of each tracker that is shown


def assign_default_styles(scoreboards: list[Scoreboard], limit: int = MAX_LEGEND_ENTRIES) -> list[Styles]:
    """Call `assign_styles` for all trackers of `scoreboards` and `limit`, highlighting the user's."""
    names = [{key.label: key.name for key in scoreboard.tracker_ids} for scoreboard in scoreboards]
    return assign_styles(scoreboards, names, list(map(list_user_labels, scoreboards)), limit)


def assign_styles(
    scoreboards: list[Scoreboard], names: list[dict[str, str]], highlighted: list[list[str]], limit: int
) -> list[Styles]:
    """Return styles for each of `scoreboards`, such that a tracker has the same one in all.

    For each scoreboard, `names` maps the labels to show to their names, and `highlighted` has labels too.
    The highlighted and then the best trackers get a legend entry, up to `limit`; the rest are grey.
    """
    keys = list(map(_make_unique_names, scoreboards, names))
    legends, highlighted_keys = [], dict[str, None]()
    for scoreboard, by_label, selected in zip(scoreboards, keys, highlighted, strict=True):
        first = [key for label, key in by_label.items() if label in selected]
        ranked = get_sorted_totals(scoreboard, scoreboard.compared_measures[0], by_label)
        legends.append((first + [by_label[label] for label in ranked if label not in selected])[:limit])
        highlighted_keys |= dict.fromkeys(first)
    has_others = any(key not in highlighted_keys for by_label in keys for key in by_label.values())
    has_others |= any(scoreboard.quoted for scoreboard in scoreboards)
    indices = _assign_style_indices(legends, list(highlighted_keys))
    styles: list[Styles] = []
    for scoreboard, shown, by_label, legend in zip(scoreboards, names, keys, legends, strict=True):
        styles.append({})
        for label, key in by_label.items():
            text, index = append_caveat(key, scoreboard, label), indices[key] if key in legend else None
            is_highlighted = key in highlighted_keys and has_others
            styles[-1][label] = TrackerStyle(shown[label], text, index, is_highlighted, label)
    return styles


def sort_highlighted_first(labels: Collection[str], styles: Styles) -> list[str]:
    """Return those of `labels` that are in `styles`, highlighted ones first and otherwise in order."""
    return sorted(filter(styles.__contains__, labels), key=lambda label: not styles[label].is_highlighted)


def interleave[T](lists: Sequence[Sequence[T]]) -> list[T]:
    """Return the first item of each of `lists`, then the second of each, and so on."""
    return [item for item in chain(*zip_longest(*lists)) if item is not None]


def _make_unique_names(scoreboard: Scoreboard, names: dict[str, str]) -> dict[str, str]:
    """Return `names`, with the source in `scoreboard` appended to those that several labels share."""
    ids, counts = {key.label: key for key in scoreboard.tracker_ids}, Counter(names.values())
    return {key: ids[key].rename(name).label if counts[name] > 1 else name for key, name in names.items()}


def _assign_style_indices(legends: list[list[str]], highlighted: list[str]) -> dict[str, int]:
    """Assign each name, `highlighted` and then best first, the lowest index unused in its `legends`."""
    reserved_colours = len(highlighted) if len(highlighted) <= MAX_HIGHLIGHTED_TRACKERS else 0
    indices: dict[str, int] = {}
    for name in dict.fromkeys([*highlighted, *interleave(legends)]):
        used = {indices.get(other) for names in [*legends, highlighted] if name in names for other in names}
        first_colour = 0 if name in highlighted else reserved_colours
        indices[name] = next(i for i in count() if i not in used and i % len(COLOURS) >= first_colour)
    return indices
