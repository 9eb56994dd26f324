"""A stored run is reused if, and only if, its dependencies are unchanged."""

import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.execution.helpers import LATE_FRAME, get_message, write_late_step_plugin
from tests.support import (
    FAST_OVERRIDES,
    ROOT,
    STATIC_TRACKER_AOR,
    Workspace,
    write_lines,
    write_moving_square,
)


@pytest.fixture
def command(workspace):
    return *workspace.write_videos(1), "tracker=mine", "measures=aor", *FAST_OVERRIDES


def encode_onnx_adder(value):
    """Return the ONNX protobuf of a graph that computes y = x + `value`."""

    def encode_field(index, content):
        if isinstance(content, int):
            return bytes([index << 3, content])
        return bytes([index << 3 | 2, len(content)]) + content

    def encode_tensor(name):
        return encode_field(1, name) + encode_field(
            2, encode_field(1, encode_field(1, 1) + encode_field(2, encode_field(1, encode_field(1, 1))))
        )

    node = encode_field(1, b"x") + encode_field(1, b"c") + encode_field(2, b"y") + encode_field(4, b"Add")
    constant = (
        encode_field(1, 1)
        + encode_field(2, 1)
        + encode_field(8, b"c")
        + encode_field(9, np.float32(value).tobytes())
    )
    graph = (
        encode_field(1, node)
        + encode_field(2, b"g")
        + encode_field(5, constant)
        + encode_field(11, encode_tensor(b"x"))
        + encode_field(12, encode_tensor(b"y"))
    )
    return encode_field(1, 8) + encode_field(7, graph) + encode_field(8, encode_field(2, 13))


def save_text(path, step):
    write_lines(path, step)


def save_module(path, step):
    write_lines(path, f"STEP = {step}")


def save_onnx(path, step):
    path.write_bytes(encode_onnx_adder(step))


# A file, how it is saved, and the expression by which a tracker gets its step from it.
SOURCES = {
    "module": (
        "late.py",
        save_module,
        "__import__('runpy') and sys.path.append('.') or __import__('late').STEP",
    ),
    "named in another file": ("step.txt", save_text, "int(open(json.load(open('run.json'))['file']).read())"),
    "safetensors": (
        "model.safetensors",
        lambda path, step: save_file({"step": np.array([step])}, path),
        "__import__('safetensors').safe_open('model' + '.safetensors', 'np').get_tensor('step')[0]",
    ),
    "onnxruntime": (
        "model.onnx",
        save_onnx,
        "__import__('onnxruntime').InferenceSession('model.onnx').run(None, {'x': [0.0]})[0][0]",
    ),
    "opencv's dnn": ("model.onnx", save_onnx, "run_network(cv2.dnn.readNetFromONNX('model.onnx'))"),
    "opencv's images": (
        "step.png",
        lambda path, step: cv2.imwrite(str(path), np.full((1, 1), step, np.uint8)),
        "int(cv2.imread('step.png')[0, 0, 0])",
    ),
    "a child process": (
        "step.txt",
        save_text,
        "int(subprocess.check_output([sys.executable, '-c', 'print(open(\"ste\" + \"p.txt\").read())']))",
    ),
}


@pytest.mark.fresh_interpreter
@pytest.mark.parametrize("source", SOURCES)
def test_late_file_read_is_traced(workspace, command, source):
    name, save, expression = SOURCES[source]
    write_moving_square(workspace.path / "videos/clip0", LATE_FRAME + 8)
    write_lines(workspace.path / "run.json", '{"file": "step.txt"}')
    preamble = """
        import cv2, numpy, subprocess

        def run_network(net):
            net.setInput(numpy.zeros(1, "f4"))
            return net.forward().item()
    """
    write_late_step_plugin(workspace, expression, preamble)
    save(workspace.path / name, 0)
    assert workspace.run(*command).read_aor()["mine"] < 0.9
    save(workspace.path / name, 2)
    second = workspace.run(*command)
    assert second.read_aor()["mine"] == 1
    assert get_message(second, "dependency_changed") == f"Tracking again: mine ({name} changed)."


def test_variable_invalidates_and_earlier_value_is_reused(workspace, command):
    workspace.write_stepping_plugin("mine", "def __init__(self): self.step = float(os.getenv('STEP', 0))")
    runs = [
        workspace.run(*command, env=env) for env in ({}, {"STEP": "2"}, {"OTHER": "2", "SLURM_JOB_ID": "7"})
    ]
    assert [(run.read_aor()["mine"] == 1, run.tracked_count) for run in runs] == [
        (False, 1),
        (True, 1),
        (False, 0),
    ]
    assert "variable STEP" in get_message(runs[1], "dependency_changed")


def test_variable_values_are_not_stored(workspace, command):
    workspace.write_stepping_plugin("mine", "def __init__(self): os.environ['TOKEN'], dict(os.environ)")
    workspace.run(*command, env={"TOKEN": "swordfish"})
    files = [path for path in (workspace.path / "outputs").rglob("*") if path.is_file()]
    assert files and not any(b"swordfish" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("max(glob.glob('saved/*.txt'))", "listing of saved"),
        ("'saved/2.txt' if os.path.exists('saved/2.txt') else 'saved/1.txt'", "saved/2.txt"),
    ],
)
def test_added_checkpoint_invalidates(workspace, command, expression, reason):
    workspace.write_stepping_plugin(
        "mine", f"def __init__(self): self.step = int(open({expression}).read())", "import glob"
    )
    write_lines(workspace.path / "saved/1.txt", 0)
    workspace.run(*command)
    write_lines(workspace.path / "saved/train.log", "epoch 2")
    assert workspace.run(*command).tracked_count == 0
    write_lines(workspace.path / "saved/2.txt", 2)
    second = workspace.run(*command)
    assert second.read_aor()["mine"] == 1 and reason in get_message(second, "dependency_changed")


def test_edited_or_shadowed_library_invalidates(workspace, command):
    library = write_lines(workspace.path / "env/site-packages/gains/__init__.py", "STEP = 0")
    workspace.write_stepping_plugin("mine", "step = gains.STEP", "import gains")
    path = {"PYTHONPATH": str(library.parents[1])}
    workspace.run(*command, env=path)
    write_lines(library, "STEP = 2.0")
    second = workspace.run(*command, env=path)
    assert second.read_aor()["mine"] == 1 and "library gains changed" in second.stderr
    for fork in ("first", "second"):
        write_lines(workspace.path / fork / "gains.py", "STEP = 2.0")
        forked = workspace.run(*command, env={"PYTHONPATH": fork})
    assert "imports second/gains.py" in forked.stderr
    write_lines(library, "STEP = 2.00")
    assert "imports the library gains" in workspace.run(*command, env=path).stderr


def test_edit_with_same_size_and_mtime_invalidates(workspace, command):
    workspace.write_stepping_plugin("mine", "step = gains.STEP", "import gains")
    module = write_lines(workspace.path / "plugins/gains.py", "STEP = 0")
    subprocess.run([sys.executable, "-m", "compileall", "-q", module], check=True)
    workspace.run(*command)
    status = module.stat()
    write_lines(module, "STEP = 2")
    os.utime(module, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert workspace.run(*command).read_aor()["mine"] == 1


UNTRACED_READ_SOURCE = """
    def __init__(self):
        libc = ctypes.CDLL(None)
        content = ctypes.create_string_buffer(1)
        libc.read(libc.open(b"un" + b"traced", 0), content, 1)
        self.step = int(content.value)
"""


def test_replay_rejects_only_the_stale_lineage(workspace, command):
    workspace.write_videos(3)
    workspace.write_stepping_plugin("mine", UNTRACED_READ_SOURCE, "import ctypes")
    write_lines(workspace.path / "untraced", 0)
    workspace.run(*command, "sequences=[clip1,clip2]")
    write_lines(workspace.path / "untraced", 2)
    workspace.run(*command, "sequences=clip0")
    complete = workspace.run(*command)
    assert (complete.read_aor()["mine"], complete.tracked_count) == (1, 2)
    assert "clip1" in get_message(complete, "replay_mismatch")
    assert workspace.run(*command).tracked_count == 0


def test_nondeterministic_tracker_is_reused_until_it_changes(workspace, command):
    random_update = """
    def update(self, image):
        return super().update(image) + [random.SystemRandom().uniform(-0.05, 0.05) for _ in range(4)]
    """
    workspace.write_stepping_plugin("mine", UNTRACED_READ_SOURCE + random_update, "import ctypes, random")
    write_lines(workspace.path / "untraced", 0)
    assert [workspace.run(*command).tracked_count for _ in range(2)] == [1, 0]
    write_lines(workspace.path / "untraced", 2)
    assert workspace.run(*command).read_aor()["mine"] > 0.95


def test_checkpoint_replaced_during_job_is_an_error(workspace, command):
    workspace.write_videos(2)
    body = """
        def __init__(self):
            self.step = int(open("step.txt").read())
            ctypes.CDLL(None).system(b"grep -q 2 step.txt || (echo 2 > step.new; mv step.new step.txt)")
    """
    workspace.write_stepping_plugin("mine", body, "import ctypes")
    write_lines(workspace.path / "step.txt", 0)
    mixed = workspace.run_unchecked(*command, "workers=1")
    assert mixed.returncode == 1 and "step.txt" in get_message(mixed, "mixed_versions")
    assert workspace.run(*command, "workers=1").read_aor()["mine"] == 1


def test_tracker_outputs_do_not_invalidate(workspace, command):
    body = """
        def __init__(self, log="debug.log"):
            if not os.path.exists("debug"):
                os.makedirs("debug")
            print(time.time(), file=open(log, "a"))
            with tempfile.NamedTemporaryFile(suffix=".png") as file:
                cv2.imwrite(file.name, numpy.zeros((2, 2)))
                cv2.imread(file.name)
    """
    workspace.write_stepping_plugin("mine", body, "import cv2, numpy, tempfile")
    write_lines(workspace.path / "debug.log", "earlier")
    assert [workspace.run(*command).tracked_count for _ in range(2)] == [1, 0]


def test_explicit_default_and_unused_seed_do_not_invalidate(workspace, command):
    workspace.write_stepping_plugin(
        "mine", "deterministic = True\ndef __init__(self, step=2): self.step = step"
    )
    both = (*command, "tracker=[mine,kcf,mil]")
    workspace.run(*both)
    second = workspace.run(*both, "seed=5", "tracker.mine.step=2")
    assert second.tracked_count == 1
    assert get_message(second, "key_changed") == "Tracking again: mil (the seed changed)."
    assert workspace.run(*both, "rerun=all").tracked_count == 3


def test_sotlab_code_invalidates_but_comments_do_not(workspace):
    copy = workspace.path / "copy/sotlab"
    shutil.copytree(ROOT / "framework/sotlab", copy, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "conf", copy / "conf")
    command, env = (
        (*workspace.write_videos(1), "tracker=kcf", *FAST_OVERRIDES),
        {"PYTHONPATH": str(copy.parent)},
    )
    workspace.run(*command)
    module = copy / "trackers/opencv.py"
    module.write_text("# A comment.\n" + module.read_text().replace('"""', '"""Edited. ', 1))
    assert workspace.run(*command, env=env).tracked_count == 0
    module.write_text(module.read_text() + "EDITED = True\n")
    assert "sotlab's trackers/opencv.py changed" in workspace.run(*command, env=env).stderr


def test_copied_project_is_validated_against_the_copy(workspace, command, tmp_path_factory):
    workspace.write_stepping_plugin("mine", "def __init__(self): self.unused = open('notes.txt').read()")
    write_lines(workspace.path / "notes.txt", "first")
    workspace.run(*command)
    copy = Workspace(shutil.copytree(workspace.path, tmp_path_factory.mktemp("copy") / "project"))
    assert copy.run(*command).tracked_count == 0
    write_lines(copy.path / "notes.txt", "other")
    assert copy.run(*command).tracked_count == 1


def test_weights_are_compared_by_content_across_roots(workspace, command):
    workspace.write_stepping_plugin(
        "mine", "def __init__(self, weights_root): open(f'{weights_root}/model').read()"
    )
    for root, content in (("weights", 1), ("moved", 1), ("retrained", 2)):
        write_lines(workspace.path / root / "model", content)
    roots = ("weights", "moved", "retrained")
    assert [workspace.run(*command, f"weights_root={root}").tracked_count for root in roots] == [1, 0, 1]


def test_rerun_none_imports_nothing_and_never_mixes_two_models(workspace, command):
    workspace.write_videos(3)
    body = "def __init__(self, device, gain=1): self.step = gain * int(open('step.txt').read())"
    workspace.write_stepping_plugin("mine", body, "assert os.path.exists('step.txt')")
    write_lines(workspace.path / "step.txt", 0)
    workspace.run(*command, "sequences=[clip0,clip1]")
    write_lines(workspace.path / "step.txt", 2)
    workspace.run(*command, "sequences=[clip1,clip2]")
    (workspace.path / "step.txt").unlink()
    stored = workspace.run_unchecked(*command, "rerun=none", "trainer=gpu", "tracker.mine.gain=1")
    assert (stored.returncode, stored.tracked_count, stored.read_aor()) == (1, 0, {"mine": 1})
    assert "clip0" in get_message(stored, "missing_run")
    assert "step.txt" in get_message(stored, "stale_runs")
    assert workspace.run(*command, "rerun=none", "sequences=[clip0,clip1]").read_aor()[
        "mine"
    ] == pytest.approx(STATIC_TRACKER_AOR)
    error = workspace.run_unchecked(*command, "rerun=none", "tracker.mine.gain=3").error
    assert "rerun=none" in error and "mine" in error and "results=outputs/store" in error


CHECKPOINT_SOURCE = "def __init__(self): self.step = int(open(max(glob.glob('saved/*.txt'))).read())"


def test_checkpoint_added_during_job_is_an_error(workspace, command):
    workspace.write_videos(2)
    update = "def update(self, image): run_untraced(b'echo 2 > saved/2.txt'); return super().update(image)"
    body = f"{CHECKPOINT_SOURCE}\n{update}"
    workspace.write_stepping_plugin(
        "mine", body, "import ctypes, glob\nrun_untraced = ctypes.CDLL(None).system"
    )
    write_lines(workspace.path / "saved/1.txt", 0)
    mixed = workspace.run_unchecked(*command, "workers=1")
    assert mixed.returncode == 1 and "listing of saved" in get_message(mixed, "mixed_versions")


def test_versions_with_different_checkpoints_are_not_merged(workspace, command):
    videos = workspace.write_videos(2)
    workspace.write_stepping_plugin("mine", CHECKPOINT_SOURCE, "import glob")
    for index, step in enumerate((0, 2)):
        write_lines(workspace.path / f"saved/{index}.txt", step)
        workspace.run(*command, f"sequences=clip{index}")
    assert workspace.run_unchecked(*command, "rerun=none").read_aor() == {"mine": 1}
    imported = workspace.run(*videos, "results=outputs/store", *FAST_OVERRIDES)
    assert len(imported.read_table("per_sequence")) == 1 and "partial_coverage" in imported.codes


def test_rerun_none_selects_version_by_pythonpath(workspace, command):
    workspace.write_stepping_plugin("mine", "step = gains.STEP", "import gains")
    for fork, step in (("first", 2), ("second", 0)):
        write_lines(workspace.path / fork / "gains.py", f"STEP = {step}")
        workspace.run(*command, env={"PYTHONPATH": fork})
    assert workspace.run(*command, "rerun=none", env={"PYTHONPATH": "first"}).read_aor() == {"mine": 1}


@pytest.mark.parametrize(
    "expression",
    [
        "'best.txt' if os.path.exists('best.txt') or open('best.txt', 'w').write('0') else None",
        "max(glob.glob('saved/*.txt'), key=os.path.getmtime)",
        "max(pathlib.Path('saved').iterdir(), key=lambda path: path.stat().st_mtime)",
    ],
)
def test_fetched_or_mtime_selected_file_invalidates(workspace, command, expression):
    workspace.write_stepping_plugin(
        "mine", f"def __init__(self): open({expression}).read()", "import glob, pathlib"
    )
    os.utime(write_lines(workspace.path / "saved/best.txt", 0), (0, 0))
    write_lines(workspace.path / "saved/last.txt", 0)
    assert [workspace.run(*command).tracked_count for _ in range(2)] == [1, 0]
    for path in workspace.path.rglob("best.txt"):
        write_lines(path, 1)
    assert "best.txt" in get_message(workspace.run(*command), "dependency_changed")


def test_external_onnx_weights_invalidate(workspace, command):
    body = "def __init__(self):\n    with contextlib.suppress(cv2.error): cv2.dnn.readNet('saved/model.onnx')"
    workspace.write_stepping_plugin("mine", body, "import contextlib, cv2")
    weights = write_lines(workspace.path / "saved/weights.data", 1)
    weights.with_name("model.onnx").write_bytes(b"\x0a\x08location\x12\x0cweights.data\x0a\x06offset")
    workspace.run(*command)
    write_lines(weights, 2)
    assert "saved/weights.data" in get_message(workspace.run(*command), "dependency_changed")


@pytest.mark.parametrize("path_expression", ["'out.txt'", "tempfile.mkdtemp(dir='.') + '/out.txt'"])
def test_subprocess_output_is_not_a_dependency(workspace, command, path_expression):
    workspace.write_videos(3)
    body = f"""
        def __init__(self):
            path = {path_expression}
            os.system(f"echo 2 > {{path}}")
            self.step = int(open(path).read())
    """
    workspace.write_stepping_plugin("mine", body, "import tempfile")
    assert [workspace.run(*command, "workers=1").tracked_count for _ in range(2)] == [3, 0]
