"""`report.html`, the page of one result."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from sotlab.datasets.annotations import ATTRIBUTE_DESCRIPTIONS
from sotlab.evaluation.result import RankingResult
from sotlab.evaluation.scoreboard import Records, Scoreboard
from sotlab.measures.auxiliary import TIMELINE_DIGITS, TIMELINE_LEVELS
from sotlab.ranking.noise import NOISE_SCOPES
from sotlab.ranking.table import INFINITY_SUBSTITUTE
from sotlab.report.formatting import format_measure
from sotlab.report.pages.document import MAX_VISIBLE, HtmlCell, TrackerIndex, build_glossary, render_page
from sotlab.report.plots import build_attribute_plots, build_plots, select_attributes
from sotlab.report.styles import Styles, assign_default_styles, sort_highlighted_first
from sotlab.report.summary import get_sorted_totals, sort_labels
from sotlab.store.entries import TrackerId

SHADE_COUNT = 6
MAX_TIMELINE_BYTES = 2_500_000


def render_job_page(result: RankingResult) -> Iterator[str]:
    """Render the report of `result` in chunks."""
    scoreboard, attributes = result.board, select_attributes(result.board)
    (styles,) = assign_default_styles([scoreboard], MAX_VISIBLE)
    labels = list(dict.fromkeys([*sort_labels(result, result.primary_measure), *styles]))
    aliases = {scoreboard.basis.format_label(label): label for label in labels}
    trackers = TrackerIndex([styles[label] for label in labels], aliases)
    glossary = build_glossary([scoreboard], result.ranker_description)
    seeds = [
        {key: value for key, value in record.items() if key != "source"}
        | {"tracker": TrackerId(record["tracker"], record["source"]).label}
        for record in scoreboard.seeds
    ]
    tables = {name: _build_attribute_table(scoreboard, name) for name in scoreboard.tables if attributes}
    variables: dict[str, Any] = {"result": result, "scoreboard": scoreboard, "seeds": seeds}
    variables |= {"attributes": attributes, "attribute_tables": tables, "noise_scopes": NOISE_SCOPES}
    return render_page("job.html.j2", trackers, _serialize_result(result, trackers), glossary, **variables)


def _serialize_result(result: RankingResult, trackers: TrackerIndex) -> dict[str, Any]:
    scoreboard, sequences, indices = result.board, result.board.sequences, trackers.indices
    styles, attributes = {item.label: item for item in trackers.styles}, list(select_attributes(scoreboard))
    measures = {format_measure(key): _serialize_measure(scoreboard, key, styles) for key in scoreboard.tables}
    plots = list(map(trackers.serialize_plot, build_plots(scoreboard, styles, with_speed=True).values()))
    for name, plot in build_attribute_plots(scoreboard, styles, MAX_VISIBLE).items():
        plots.append(trackers.serialize_plot(plot, attributes.index(name)))
    previews = msgspec.to_builtins(result.frame_previews)
    for preview in chain(*previews.values()):
        preview["predictions"] = {indices[label]: item for label, item in preview["predictions"].items()}
    tags = {name: filter(attributes.__contains__, scoreboard.attributes.get(name, [])) for name in sequences}
    return {
        "sequences": [{"name": name, "attributes": list(map(attributes.index, tags[name]))} for name in tags],
        "lengths": scoreboard.sequence_lengths,
        "attributes": attributes,
        "attribute_descriptions": [ATTRIBUTE_DESCRIPTIONS.get(name, name) for name in attributes],
        "measures": measures,
        "initial_measure": format_measure(result.robust_measure),
        "initial_sequence": sequences.index(next(iter(previews), sequences[0])),
        "initial_pair": [indices[label] for label in _select_initial_pair(result, styles)],
        "plots": plots,
        "timeline_digits": TIMELINE_DIGITS[: TIMELINE_LEVELS + 1],
        "timelines": {indices[label]: item for label, item in _select_timelines(scoreboard, styles)},
        "previews": {sequences.index(name): frames for name, frames in previews.items()},
    }


def _select_initial_pair(result: RankingResult, styles: Styles) -> tuple[str, str]:
    """Pair the user's best tracker in `result` with the baseline, its uncorrected form or the best other."""
    preferred = sort_highlighted_first(styles, styles)
    if baseline := result.baseline_comparison and result.baseline_comparison.baseline:
        return next((label for label in preferred if label != baseline), preferred[0]), baseline
    if drift := result.board.drift:
        return f"{drift[0]['tracker']}+{drift[0]['drift']}", drift[0]["tracker"]
    return preferred[0], next((label for label in styles if label != preferred[0]), preferred[0])


def _select_timelines(scoreboard: Scoreboard, styles: Styles) -> list[tuple[str, Any]]:
    """Return the labels and timelines of the first tracker in `styles`, and of as many more as fit."""
    labels = filter(scoreboard.timelines.get, sort_highlighted_first(styles, styles))
    pairs = [(label, scoreboard.timelines[label]) for label in labels]
    sizes = np.cumsum([len(msgspec.json.encode(timelines)) for _, timelines in pairs[1:]])
    return pairs[: 1 + int((sizes <= MAX_TIMELINE_BYTES).sum())]


def _serialize_measure(scoreboard: Scoreboard, name: str, styles: Styles) -> dict[str, Any]:
    """Return the measure `name` of the trackers in `styles`. The script can recompute a mean or a sum."""
    table, totals = scoreboard.tables[name], scoreboard.totals[name]
    values = table.values[[list(table.trackers).index(label) for label in styles]]
    reductions = {"mean": table.values.mean(axis=1), "sum": table.values.sum(axis=1)}
    matches = (key for key, reduced in reductions.items() if np.allclose(reduced, totals, equal_nan=True))
    scores = [scoreboard.by_attribute.get(label, {}) for label in styles]
    by_attribute = [[row[key].totals[name] for row in scores] for key in select_attributes(scoreboard)]
    limits = -INFINITY_SUBSTITUTE, INFINITY_SUBSTITUTE  # JSON has no infinity
    return {
        "higher_is_better": table.higher_is_better,
        "bounded": table.bounded,
        "reduction": next(matches, None) if name in scoreboard.ranked_measures else None,
        "values": values.round(5).clip(*limits).tolist(),
        "by_attribute": np.round(by_attribute, 7).clip(*limits).tolist(),
    }


def _build_attribute_table(scoreboard: Scoreboard, measure: str) -> Records:
    """Build the table of `measure` by attribute, shaded by rank so that an outlier does not dominate."""
    labels = list(get_sorted_totals(scoreboard, measure))
    sign = 1 if scoreboard.tables[measure].higher_is_better else -1
    rows: Records = [{"tracker": scoreboard.basis.format_label(label)} for label in labels]
    for name, count in select_attributes(scoreboard).items():
        totals = np.array([scoreboard.by_attribute[label][name].totals[measure] for label in labels])
        quality = np.nan_to_num(sign * totals, nan=-np.inf)
        ranks = np.sort(quality).searchsorted(quality, "right") - 1
        shades = ranks * (SHADE_COUNT - 1) // max(len(labels) - 1, 1)
        for row, total, shade in zip(rows, totals.tolist(), shades, strict=True):
            row[f"{name} ({count})"] = HtmlCell(total, "" if np.isnan(total) else f"shade{shade}")
    return rows
