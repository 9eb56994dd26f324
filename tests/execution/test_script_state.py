"""Each tracker imports its own modules, with the values that the calling script has set on them."""

import os

import pytest

from sotlab import InputError
from tests.support import FAST_OVERRIDES, STATIC_TRACKER_AOR, STEPPING_TRACKER_SOURCE, write_lines

STATIC_AOR = round(STATIC_TRACKER_AOR, 3)
FORK_AORS = pytest.approx({"a": STATIC_TRACKER_AOR, "b": 1})


@pytest.fixture
def fork_overrides(workspace):
    for name, step in (("a", 0), ("b", 2)):
        write_lines(workspace.path / f"repo_{name}/lib/model.py", f"STEP = {step}")
    return *workspace.write_videos(1), *FAST_OVERRIDES


@pytest.mark.parametrize("workers", [0, 1])
def test_forks_that_import_lib_in_their_constructors_stay_separate(workspace, fork_overrides, workers):
    for name in "ab":
        body = f"""
            def __init__(self):
                sys.path.insert(0, "repo_{name}")
                self.step = __import__("lib.model").model.STEP
        """
        workspace.write_stepping_plugin(name, body)
    assert workspace.run(*fork_overrides, "tracker=[a,b]", f"workers={workers}").read_aor() == FORK_AORS


@pytest.mark.usefixtures("two_cores")
def test_forks_that_import_lib_at_module_level_stay_separate(workspace, fork_overrides):
    log_statement = "os.write(1, b'imported %d' % os.getpid() + os.linesep.encode())"  # atomic, unlike print
    for name in "ab":
        preamble = f"sys.path.append('repo_{name}')\nfrom lib.model import STEP\n{log_statement}"
        workspace.write_stepping_plugin(name, "def __init__(self, step=STEP): self.step = step", preamble)
    result = workspace.run(*fork_overrides, "tracker=[a,b]")
    assert result.read_aor() == FORK_AORS
    assert len({line for line in result.stdout.splitlines() if line.startswith("imported")}) == 2
    sweep = workspace.run("-m", *fork_overrides, "tracker=a,b", "store=other")
    assert {row["tracker"]: float(row["aor"]) for row in sweep.read_table("variants/summary")} == FORK_AORS


@pytest.mark.parametrize(
    "path_statement", ["sys.path.insert(0, repo)", "repo in sys.path or sys.path.append(repo)"]
)
def test_script_that_imports_both_forks(workspace, fork_overrides, path_statement):
    for name in "ab":
        preamble = (
            "import os, sys",
            f"repo = os.path.abspath('repo_{name}')",
            path_statement,
            "from lib.model import STEP",
        )
        write_lines(
            workspace.path / f"{name}.py", *preamble, STEPPING_TRACKER_SOURCE.replace("self.step", "STEP")
        )
    assert workspace.run_script("import a, b\naor({'a': a.Stepping, 'b': b.Stepping})") == [
        f"{STATIC_AOR} 1.0 tracked 2"
    ]


def test_script_that_replaces_one_forks_modules_with_the_others(workspace, fork_overrides):
    source = """
        trackers = {}
        for name in "ab":
            sys.path.insert(0, f"repo_{name}")
            for module in [module for module in sys.modules if module.startswith("lib")]:
                del sys.modules[module]
            trackers[name] = __import__("lib.tracker").tracker.Stepping
        aor(trackers)
    """
    for name in "ab":
        tracker = STEPPING_TRACKER_SOURCE.replace("self.step", "model.STEP")
        write_lines(workspace.path / f"repo_{name}/lib/tracker.py", "import lib.model as model", tracker)
    assert workspace.run_script(source) == [f"{STATIC_AOR} 1.0 tracked 2"]


@pytest.mark.parametrize(
    ("expression", "setting"),
    [
        ("config.STEP", "config.STEP = {}"),
        ("cfg['track']['step']", "config.cfg['track']['step'] = {}"),
        ("config.Options.step", "config.Options.step = {}"),
        ("config.Options.Test.step", "config.Options.Test.step = {}"),
        ("config.get()['step']", "config.get()['step'] = {}"),
        ("__import__('late').step()", "import late; late.step = eval('lambda: {}')"),
    ],
)
def test_module_value_reaches_workers_and_the_cache_key(workspace, fork_overrides, expression, setting):
    options = ("class Options:", "    step = 0", "    class Test: step = 0")
    getter = ("import functools", "@functools.cache", "def get(): return {'step': 0}")
    write_lines(workspace.path / "config.py", "STEP = 0", "cfg = {'track': {'step': 0}}", *options, *getter)
    write_lines(workspace.path / "late.py", "def step(): return 0")
    write_lines(
        workspace.path / "mine.py",
        "import config",
        "from config import cfg",
        STEPPING_TRACKER_SOURCE.replace("self.step", expression),
    )
    calls = [setting.format(2), "aor(mine.Stepping)", "aor(mine.Stepping, workers=0)"]
    lines = workspace.run_script("\n".join(["import config, mine", "aor(mine.Stepping)", *calls]))
    assert lines == [f"{STATIC_AOR} tracked 1", "1.0 tracked 1", "1.0 tracked 0"]


def test_value_copied_on_import_or_into_a_default_reaches_workers(workspace, fork_overrides):
    write_lines(workspace.path / "config.py", "STEP = 0")
    workspace.write_stepping_plugin("plugin", "step = STEP", "from config import STEP")
    default = "    def __init__(self, step=config.STEP): self.step = step"
    write_lines(workspace.path / "mine.py", "import config", STEPPING_TRACKER_SOURCE, default)
    source = "import config\nconfig.STEP = 2\nimport mine\naor(['plugin', mine.Stepping])"
    assert workspace.run_script(source) == ["1.0 1.0 tracked 2"]


def test_value_on_an_installed_package_reaches_workers(workspace, fork_overrides):
    write_lines(workspace.path / "site-packages/gains/__init__.py", "STEP = 0")
    tracker = STEPPING_TRACKER_SOURCE.replace("self.step", "gains.STEP")
    source = f"import gains\ngains.STEP = 2\n{tracker}\naor(Stepping)"
    assert workspace.run_script(f"sys.path.append('site-packages')\n{source}") == ["1.0 tracked 1"]


@pytest.mark.parametrize(
    "expression", ["mine.LOCK", "import_quietly('mine')"], ids=["imported", "import error caught"]
)
def test_unpicklable_value_is_rejected_by_name(workspace, fork_overrides, expression):
    write_lines(workspace.path / "mine.py", "LOCK = None")
    helper = """
        def import_quietly(name):
            try:
                __import__(name)
            except Exception:
                pass
    """
    preamble = "import mine" if expression == "mine.LOCK" else helper
    workspace.write_stepping_plugin("plugin", f"def __init__(self): {expression}", preamble)
    with pytest.raises(InputError, match=r"mine\.LOCK .*_thread\.lock.*functools\.partial"):
        workspace.run_script("import threading, mine\nmine.LOCK = threading.Lock()\naor('plugin')")


def test_values_that_the_tracker_does_not_import_are_ignored(workspace, fork_overrides):
    write_lines(workspace.path / "config.py", "cfg = {'step': 0}")
    write_lines(
        workspace.path / "training.py",
        "from config import cfg",
        "print('imported')",
        "class Trainer: pass",
        "trainer, LOCK = Trainer(), None",
        "trainer.cfg = cfg",
    )
    workspace.write_stepping_plugin("plugin", "step = config.cfg['step']", "import config")
    source = "import threading, training\ntraining.LOCK = threading.Lock()\ntraining.cfg['step'] = 2"
    assert workspace.run_script(f"{source}\naor('plugin')") == ["imported", "1.0 tracked 1"]


def test_modules_still_share_an_overridden_object(workspace, fork_overrides):
    write_lines(workspace.path / "config.py", "cfg = {'track': {'step': 0, 'gain': 0}}")
    write_lines(workspace.path / "mine.py", "import config", "TRACK = config.cfg['track']")
    body = """
        def __init__(self):
            mine.config.cfg["track"]["step"] = 1
            self.step = mine.TRACK["step"] * mine.TRACK["gain"]
    """
    workspace.write_stepping_plugin("plugin", body, "import mine")
    assert workspace.run_script("import mine\nmine.TRACK['gain'] = 2\naor('plugin')") == ["1.0 tracked 1"]


def test_value_reaches_a_module_imported_on_another_thread(workspace, fork_overrides):
    write_lines(workspace.path / "config.py", "STEP = 0")
    body = "step = ThreadPoolExecutor().submit(__import__, 'config').result().STEP"
    workspace.write_stepping_plugin("plugin", body, "from concurrent.futures import ThreadPoolExecutor")
    assert workspace.run_script("import config\nconfig.STEP = 2\naor('plugin')") == ["1.0 tracked 1"]


def test_overridden_values_are_reported_even_without_tracking(workspace, fork_overrides):
    write_lines(workspace.path / "mine.py", "GAIN = 0", STEPPING_TRACKER_SOURCE)
    source = """
        import mine
        mine.GAIN = 1
        for _ in range(2):
            scores = sotlab.evaluate(pathlib.Path("videos"), mine.Stepping, measures="aor")
            (note,) = [item for item in scores.diagnostics if item.code == "script_overrides"]
            print("mine.GAIN" in note.message)
    """
    assert workspace.run_script(source) == ["True", "True"]


def test_module_edited_between_jobs_uses_the_new_file(workspace, fork_overrides):
    write_lines(workspace.path / "mine.py", STEPPING_TRACKER_SOURCE)
    edit = "path = pathlib.Path('mine.py'); path.write_text(path.read_text().replace('= 2', '= 0'))"
    lines = workspace.run_script(f"import mine\naor(mine.Stepping)\n{edit}\naor(mine.Stepping)")
    assert lines == ["1.0 tracked 1", f"{STATIC_AOR} tracked 1"]


@pytest.mark.parametrize("preparation", ["", "vars(mine).pop('__cached__', None)"], ids=["3.14", "3.15"])
def test_module_edited_before_the_first_job_is_rejected(workspace, fork_overrides, preparation):
    write_lines(workspace.path / "mine.py", STEPPING_TRACKER_SOURCE)
    source = f"""
        import mine
        {preparation}
        path = pathlib.Path("mine.py")
        path.write_text(path.read_text().replace("= 2", "= 0.0"))
        aor(mine.Stepping)
    """
    with pytest.raises(InputError, match=r"mine\.py .*reload"):
        workspace.run_script(source)


def test_registry_filled_by_imports_is_not_overridden(workspace, fork_overrides):
    registry = ("KNOWN = {}", "def add(kind):", "    assert not KNOWN", "    KNOWN['mine'] = kind")
    write_lines(workspace.path / "registry.py", *registry)
    write_lines(
        workspace.path / "mine.py", "import registry", STEPPING_TRACKER_SOURCE, "registry.add(Stepping)"
    )
    assert workspace.run_script("import mine\naor(mine.Stepping)\naor(mine.Stepping)") == [
        "1.0 tracked 1",
        "1.0 tracked 0",
    ]


def test_constant_of_a_built_in_tracker_reaches_workers(workspace, fork_overrides):
    source = (
        "from sotlab.trackers import opencv\naor('kcf')\nopencv.SMALLEST_SIDE = 40\naor('kcf')\naor('kcf')"
    )
    before, after, again = (line.split() for line in workspace.run_script(source, in_process=False))
    assert float(after[0]) < 0.3 < float(before[0]) and (after[2], again[2]) == ("1", "0")


def test_cached_function_and_set_in_a_script_have_a_stable_key(workspace, fork_overrides):
    source = "\n".join(
        [
            "import functools",
            "WORDS = {'a', 'b', 'c', 'd'}",
            "@functools.cache\ndef step(): return len(WORDS) // 2",
            STEPPING_TRACKER_SOURCE.replace("self.step", "step()"),
            "aor(Stepping)",
        ]
    )
    assert [workspace.run_script(source, in_process=False) for _ in range(2)] == [
        ["1.0 tracked 1"],
        ["1.0 tracked 0"],
    ]


def test_fork_that_prepends_itself_to_a_path_with_both_forks(workspace, fork_overrides):
    for name in "ab":
        preamble = f"sys.path.insert(0, os.path.abspath('repo_{name}'))\nfrom lib.model import STEP"
        workspace.write_stepping_plugin(name, "step = STEP", preamble)
    both = os.pathsep.join(str(workspace.path / f"repo_{name}") for name in "ab")
    assert workspace.run(*fork_overrides, "tracker=[a,b]", env={"PYTHONPATH": both}).read_aor() == FORK_AORS


def test_plugin_file_does_not_shadow_a_script_module(workspace, fork_overrides):
    write_lines(workspace.path / "utils.py", "def step(): return 2")
    write_lines(workspace.path / "plugins/utils.py", "def step(): return 0")
    source = f"import utils\n{STEPPING_TRACKER_SOURCE.replace('self.step', 'utils.step()')}\naor(Stepping)"
    assert workspace.run_script(source) == ["1.0 tracked 1"]


def test_mutated_argument_is_restored_for_the_next_run(workspace, fork_overrides):
    workspace.write_videos(2)
    workspace.write_stepping_plugin("plugin", "def __init__(self, steps=[0, 2]): self.step = steps.pop()")
    source = f"""{STEPPING_TRACKER_SOURCE}
    def __init__(self, steps): self.step = steps.pop()
import collections, functools
aor(['plugin', functools.partial(Stepping, steps=collections.deque([0, 2]))], workers=1)
"""
    assert workspace.run_script(source) == ["1.0 1.0 tracked 4"]
