"""YAML values and sweeps that would silently mean something else."""

import pytest

from tests.support import FAST_OVERRIDES, write_lines

BODY = """
    def __init__(self, value=None):
        print("value", repr(value))
"""


@pytest.mark.parametrize("text", ["0300", "off", "No", "0x1F", "1:30", "[1, 010]", "{mode: on}"])
def test_an_ambiguous_yaml_value_is_refused(workspace, text):
    workspace.write_stepping_plugin("mine", BODY)
    write_lines(workspace.path / "plugins/named.yaml", "tracker: mine", f"value: {text}")
    error = workspace.run_unchecked(*workspace.write_videos(1), "tracker=named").error
    assert "named.yaml: line 2" in error and "is ambiguous" in error


def test_plain_and_quoted_yaml_values_reach_the_tracker(workspace):
    workspace.write_stepping_plugin("mine", BODY)
    write_lines(
        workspace.path / "plugins/named.yaml",
        "tracker: mine",
        "value: ['0300', \"off\", false, 0, 0.5, 1e-3]",
    )
    result = workspace.run(*workspace.write_videos(1), "tracker=named", *FAST_OVERRIDES)
    assert "value ['0300', 'off', False, 0, 0.5, 0.001]" in result.stdout


def test_an_ambiguous_value_in_an_experiment_is_refused(workspace):
    write_lines(
        workspace.path / "configs/experiment/mine.yaml",
        "# @package _global_",
        "defaults: [shared]",
        "report: no",
    )
    write_lines(workspace.path / "configs/experiment/shared.yaml", "# @package _global_", "seed: 0300")
    result = workspace.run_unchecked("dataset=vot", "experiment=mine", "-cd", "configs")
    assert "shared.yaml: line 2: 0300 is ambiguous" in result.error


@pytest.mark.parametrize("override", ["store=glob(runs/*)", "ranker=glob(nothing*)", "seed=range(3,3)"])
def test_an_empty_sweep_is_refused(workspace, override):
    assert override in workspace.run_unchecked("-m", "dataset=vot", override).error


def test_an_empty_sweep_in_a_config_file_is_refused(workspace):
    lines = "# @package _global_", "hydra: {sweeper: {params: {store: glob(runs/*)}}}"
    write_lines(workspace.path / "configs/experiment/mine.yaml", *lines)
    assert (
        "has no job"
        in workspace.run_unchecked("dataset=vot", "experiment=mine", "-m", "-cd", "configs").error
    )
