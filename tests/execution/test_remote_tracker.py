"""Plugins that run in a tracker process under `python=`."""

import sys

import pytest

import sotlab
from tests.support import FAST_OVERRIDES, write_lines, write_moving_square

FAULTY_TRACKER_BODY = """
    def __init__(self, fault):
        self.fault = fault

    def update(self, image):
        if image.shape[1] > 90 and self.fault == "exception":
            raise KeyError("missing")
        if image.shape[1] > 90:
            os.kill(os.getpid(), 9) if self.fault == "kill" else stall("inf")
        return super().update(image)
"""


@pytest.fixture
def overrides(workspace, other_python):
    return *workspace.write_videos(2), f"python={other_python}", "measures=aor", "workers=1", *FAST_OVERRIDES


def test_tracker_runs_without_the_packages_of_sotlabs_environment(workspace, overrides, other_python):
    preamble = f"""
        import importlib.util
        assert sys.executable == "{other_python}" and not importlib.util.find_spec("hydra")

        @sotlab.load_once
        def load_gains():
            return [float(open("gain.txt").read())]
    """
    body = """
        def __init__(self, step=1, seed=None):
            self.step, self.frames = step * load_gains().pop(), []
            assert seed is not None

        def update(self, image):
            self.frames.append(image)
            assert len({frame.tobytes() for frame in self.frames}) == len(self.frames)
            return sotlab.Estimate(super().update(image), 0.5, events=("looked",))
    """
    workspace.write_stepping_plugin("mine", body, preamble)
    write_moving_square(workspace.path / "videos/wider", 12)
    write_lines(workspace.path / "gain.txt", 1)
    overrides = (*overrides, "tracker=mine", "tracker.mine.step=2")
    assert workspace.run(*overrides).read_aor() == {"mine": 1}
    assert sotlab.read_run(workspace.list_stored_runs()[0]).events == {"looked": list(range(1, 8))}
    assert workspace.run(*overrides).tracked_count == 0
    write_lines(workspace.path / "gain.txt", 3)
    assert any(
        item.code == "dependency_changed" and "gain.txt" in item.message
        for item in workspace.run(*overrides).diagnostics
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("exception", "KeyError: 'missing' ("), ("kill", "signal 9"), ("hang", "timeout=3")],
)
@pytest.mark.usefixtures("stall_clock")
def test_fault_fails_only_one_sequence(workspace, overrides, fault, reason):
    workspace.write_stepping_plugin("faulty", FAULTY_TRACKER_BODY)
    write_moving_square(workspace.path / "videos/long", 16)
    result = workspace.run_unchecked(
        *overrides, "tracker=faulty", f"tracker.faulty.fault={fault}", "timeout=3"
    )
    (failure,) = [item for item in result.diagnostics if item.code == "tracker_failed"]
    assert reason in failure.message and "Traceback" not in result.stderr
    assert result.read_aor() == {"faulty": pytest.approx(2 / 3)}


def test_script_value_reaches_the_tracker_process(workspace, overrides, other_python):
    write_lines(workspace.path / "gains.py", "STEP = 0")
    workspace.write_stepping_plugin("mine", "step = gains.STEP", "import gains")
    call = f"aor(sotlab.spec('tracker', 'mine', python='{other_python}'))"
    assert workspace.run_script(f"import gains\ngains.STEP = 2\n{call}") == ["1.0 tracked 2"]


def test_numpy_arguments_and_a_module_level_lambda(workspace, overrides, other_python):
    write_lines(workspace.path / "helper.py", "total = lambda values: sum([value for value in values])")
    workspace.write_stepping_plugin(
        "mine", "def __init__(self, a, b): self.step = helper.total([a, *b])", "import helper"
    )
    spec = f"sotlab.spec('tracker', 'mine', python='{other_python}', a=numpy.float64(1), b=numpy.ones(1))"
    assert workspace.run_script(f"import helper, numpy\naor({spec})") == ["1.0 tracked 2"]


def test_editable_install_beside_sotlab_is_not_importable(workspace, overrides):
    """`sitecustomize` simulates the `.pth` file of an editable install."""
    write_lines(workspace.path / "baseline/mytrack.py", "")
    path_statement = f"if sys.prefix == {sys.prefix!r}: sys.path.append({str(workspace.path / 'baseline')!r})"
    write_lines(workspace.path / "site/sitecustomize.py", "import sys", path_statement)
    workspace.write_stepping_plugin("mine", "pass", "import mytrack")
    result = workspace.run_unchecked(
        *overrides, "tracker=mine", env={"PYTHONPATH": str(workspace.path / "site")}
    )
    assert "No module named 'mytrack'" in result.error


def test_reading_annotations_is_not_a_configuration_change(workspace, overrides, other_python):
    annotated = ("LIMIT: int = 9", "@dataclasses.dataclass", "class Options:", "    step: int = 2")
    write_lines(workspace.path / "options.py", "import dataclasses", *annotated)
    workspace.write_stepping_plugin("mine", "step = options.Options().step", "import options")
    call = f"aor(sotlab.spec('tracker', 'mine', python='{other_python}'))"
    source = f"import options\n{call}\noptions.__annotations__, options.Options.__annotations__\n{call}"
    assert workspace.run_script(source) == ["1.0 tracked 2", "1.0 tracked 0"]
