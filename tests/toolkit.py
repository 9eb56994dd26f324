"""The VOT toolkit as a reference implementation, and random regions in its types."""

import json
from argparse import Namespace

import numpy as np
import pytest
import yaml

from tests.support import write_lines

SIZE = (120, 90)
ANCHOR_STACK = {
    "type": "multistart",
    "analyses": [
        {"type": "multistart_eao_score", "low": 115, "high": 755},
        {"type": "multistart_average_ar"},
    ],
}


def import_region_module():
    return pytest.importorskip("vot.region")


def make_random_region(rng, kind, centre, size=None):
    """Return a random region of `kind` and `size` around `centre`. It may be thin or outside the image."""
    size = rng.integers(1, 40, 2) if size is None else np.array(size)
    corner = centre - size / 2
    if kind == "mask":
        pixels = rng.random(size[::-1]) < rng.choice([0.6, 0.98])
        return import_region_module().Mask(pixels, tuple(map(int, corner)), optimize=True)
    if kind == "polygon":
        return import_region_module().Polygon(
            [tuple(corner + size * rng.random(2)) for _ in range(rng.integers(4, 8))]
        )
    return import_region_module().Rectangle(*np.round(corner * 2) / 2, *size + rng.choice([0, 0.5, 0.3], 2))


def make_empty_mask():
    return import_region_module().Mask(np.zeros((0, 0)))


def write_regions(path, regions):
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("vot.region.io").write_trajectory(str(path), regions)
    return path


def write_workspace(directory, experiment, lengths, trackers, size=SIZE):
    write_lines(
        directory / "stack.yaml", yaml.safe_dump({"title": "t", "experiments": {"baseline": experiment}})
    )
    write_lines(directory / "config.yaml", "registry: [./trackers.ini]", "stack: stack.yaml")
    write_lines(directory / "trackers.ini", *(f"[{name}]\nprotocol = trax\ncommand = x" for name in trackers))
    write_lines(directory / "sequences/list.txt", *lengths)
    for name, length in lengths.items():
        write_lines(
            directory / "sequences" / name / "sequence",
            f"width={size[0]}",
            f"height={size[1]}",
            f"length={length}",
        )


def run_analysis(directory):
    """Run `vot analysis` in `directory`, and return each analysis's values by tracker."""
    cli = pytest.importorskip("vot.utilities.cli")
    options = {"trackers": [], "sequences": None, "experiments": None, "format": "json", "name": "out"}
    cli.do_analysis(Namespace(workspace=str(directory), debug=False, **options))
    content = json.loads((directory / "analysis/out.json").read_text())
    (experiment,) = content["results"].values()
    return [dict(zip(content["trackers"], values, strict=True)) for values in experiment["results"]]


def compute_anchor_scores(directory):
    eao, accuracy_robustness = run_analysis(directory)
    return {
        name: {
            "eao": eao[name][0],
            "accuracy": accuracy_robustness[name][0],
            "robustness": accuracy_robustness[name][1],
        }
        for name in eao
    }


def assert_scores_match(scores, expected):
    rows = {row["tracker"]: row for row in scores.summary()}
    assert rows.keys() == expected.keys()
    for name, values in expected.items():
        assert {measure: rows[name][measure] for measure in values} == pytest.approx(values, abs=1e-6), name
