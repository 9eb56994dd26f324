"""A setting is declared once, in an option class, and both front ends take it from there."""

from dataclasses import fields
from pathlib import Path

import pytest

import sotlab
from sotlab.config.composition import compose_config, resolve_config
from sotlab.config.options import JobOptions, get_settings
from tests.support import FAST_OVERRIDES, write_lines


def test_setting_names_are_unique_across_option_classes():
    defaults = JobOptions.from_settings()
    names = [option.name for group in vars(defaults).values() for option in fields(group)]
    assert len(names) == len(set(names))


def test_command_line_and_python_have_equal_defaults():
    config = resolve_config(compose_config([]))
    settings = {name: config[name] for name in get_settings()}
    assert JobOptions.from_settings(**settings) == JobOptions.from_settings()


def test_values_are_converted_to_declared_types():
    options = JobOptions.from_settings(results="a", sequences=7, uncertainty={"rounds": 0}, store="b")
    assert (options.inputs.results, options.inputs.sequences) == ([Path("a")], ["7"])
    assert (options.ranking.uncertainty.rounds, options.tracking.store) == (0, Path("b"))


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"sequence": "Deer"}, "'sequence'.* sequences"),
        ({"task": "train"}, "^task .*'train'"),
        ({"holdout": 1.5}, r"^holdout .* 1\.5$"),
        ({"shards": 2, "shard": 2}, "^shard .* 0 to 1.* 2$"),
        ({"eao_interval": [9, 3]}, r"^eao_interval .*\[9, 3\]"),
        ({"box_format": {"mine": "xyxy"}}, "^box_format .*'xyxy'"),
        ({"report_frames": -1}, "^report_frames .* -1$"),
    ],
)
def test_invalid_setting_is_rejected(settings, pattern):
    with pytest.raises(sotlab.InputError, match=pattern):
        sotlab.evaluate("vot", **settings)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["dataset=vot", "lower_is_better=true"], "lower_is_better"),
        (["dataset=vot", "repeats=2"], "repeats"),
        (["scores=table.csv", "holdout=0.5"], "holdout"),
    ],
)
def test_unused_override_is_reported(workspace, overrides, key):
    write_lines(workspace.path / "table.csv", "sequence,a,b", "walk,0.5,0.4", "run,0.6,0.3")
    result = workspace.run(*overrides, *FAST_OVERRIDES)
    messages = [warning.message for warning in result.warnings if warning.code == "unused_override"]
    assert [message.partition("=")[0] for message in messages] == [key]
