"""Small datasets on disk, and a workspace in which tests run the command line."""

import csv
import logging
import os
import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from http.server import ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent, indent
from threading import Thread
from unittest.mock import patch

import av
import cv2
import numpy as np

from sotlab.cli.main import main
from sotlab.config.discovery import scope_plugins

ROOT = Path(__file__).resolve().parents[1]
BOX_ROW = "10,10,20,20"
# On `write_moving_square`, a tracker that steps two pixels is exact, and a static one has this AOR.
STATIC_TRACKER_AOR = np.mean([(16 - shift) / (16 + shift) for shift in range(0, 16, 2)])
STEPPING_TRACKER_SOURCE = """
class Stepping:
    step = 2

    def init(self, image, box):
        self.box = box

    def update(self, image):
        self.box[0] += self.step
        return self.box
"""
# For a plugin. It blocks until the fixture `stall_clock` has advanced by `seconds`.
STALL_SOURCE = """
def stall(seconds):
    marker = f"stall-{os.getpid()}-{seconds}-{time.time_ns()}"
    open(marker, "w").close()
    while os.path.exists(marker):
        time.sleep(0.005)
"""
FAST_OVERRIDES = ("report=false", "uncertainty.rounds=0")
# The client would otherwise contact outside addresses, even offline.
OFFLINE_WANDB = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
}


def write_lines(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")
    return path


def format_box_rows(boxes):
    return [",".join(map(repr, box)) for box in np.asarray(boxes).tolist()]


def write_images(directory, names, size=(64, 48)):
    """Write an image for each of `names`, filled with 10 times its index, which shows the read order."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        cv2.imwrite(str(directory / name), np.full((*size[::-1], 3), index * 10, dtype=np.uint8))


def write_moving_square(directory, length=8, seed=0):
    """Write a sequence in which a textured square moves two pixels a frame."""
    rng = np.random.default_rng(seed)
    texture = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
    boxes = [[10 + 2 * frame, 20, 16, 16] for frame in range(length)]
    write_lines(directory / "groundtruth.txt", *format_box_rows(boxes))
    for frame, (x, y, _, _) in enumerate(boxes):
        image = np.full((64, 64 + 2 * length, 3), 90, dtype=np.uint8)
        image[y : y + 16, x : x + 16] = texture
        cv2.imwrite(str(directory / f"{frame + 1}.png"), image)


def write_clip(path, seconds, size=(160, 120)):
    """Write an MP4 in which a white 16-pixel square starts at x = 10 and moves two pixels a frame."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", width=size[0], height=size[1], time_base=Fraction(1, 120_000))
        for frame, time in enumerate(seconds):
            image = np.full((*size[::-1], 3), (40, 120, 60), dtype=np.uint8)
            image[20:36, 10 + 2 * frame : 26 + 2 * frame] = 255
            video_frame = av.VideoFrame.from_ndarray(image, "bgr24")
            video_frame.pts, video_frame.time_base = round(time * 120_000), Fraction(1, 120_000)
            file.mux(stream.encode(video_frame))
        file.mux(stream.encode())
    return path


def zero_packet(path, index):
    with av.open(path) as file:
        packets = sorted((item for item in file.demux(video=0) if item.size), key=lambda item: item.pts)
    content, packet = bytearray(path.read_bytes()), packets[index]
    content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def build_environment(home):
    directories = {f"WANDB_{name}_DIR": str(home / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    headless = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "BROWSER": "", "SSH_CONNECTION": "tests"}
    return (
        os.environ
        | OFFLINE_WANDB
        | directories
        | headless
        | {"PYTHONUTF8": "1", "ORT_DISABLE_TELEMETRY": "1"}
    )


@contextmanager
def serve_http(handler):
    """Yield a server on the loopback interface that answers with the class `handler`, at its `url`."""
    with (
        patch.dict(os.environ, no_proxy="127.0.0.1"),
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
    ):
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def capture_stream(name):
    """Redirect `sys.stdout` or `sys.stderr`, and the descriptor that workers inherit, to a temporary file."""
    descriptor = {"stdout": 1, "stderr": 2}[name]
    original = os.dup(descriptor)
    with tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8") as file, patch.object(sys, name, file):
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(original, descriptor)
            os.close(original)


@contextmanager
def capture_diagnostics():
    """Yield a list that receives each `Diagnostic` that the pipeline logs."""
    diagnostics, handler = [], logging.Handler()
    handler.emit = lambda record: diagnostics.extend(filter(None, [getattr(record, "diagnostic", None)]))
    logging.getLogger("sotlab").addHandler(handler)
    try:
        yield diagnostics
    finally:
        logging.getLogger("sotlab").removeHandler(handler)


def call_main(arguments, directory, variables=()):
    """Return the exit status, stdout and stderr of the command line, called in this process."""
    with (
        chdir(directory),
        patch.dict(os.environ, build_environment(directory) | dict(variables)),
        capture_stream("stdout") as stdout,
        capture_stream("stderr") as stderr,
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=stderr)
        warnings.filterwarnings("ignore", category=DeprecationWarning)  # as outside pytest
        try:
            main(arguments)
            returncode = 0
        except SystemExit as exit_request:
            returncode = exit_request.code or 0
        for file in (stdout, stderr):
            file.seek(0)
        return returncode, stdout.read(), stderr.read()


def call_script(run, target, arguments, directory):
    """Return the globals and stdout of `run(target)`, one of runpy's functions, called as `__main__`."""
    modules = set(sys.modules)
    with (
        chdir(directory),
        patch.dict(os.environ, build_environment(directory)),
        patch.object(sys, "argv", [target, *arguments]),
        patch.object(sys, "path", [str(directory), *sys.path]),
        scope_plugins(),
        capture_stream("stdout") as stdout,
    ):
        try:
            variables = run(target, run_name="__main__")
        finally:
            for name in [name for name in sys.modules.keys() - modules if is_module_under(name, directory)]:
                del sys.modules[name]
        stdout.seek(0)
        return variables, stdout.read()


def is_module_under(module_name, directory):
    content = getattr(sys.modules[module_name], "__dict__", {})
    paths = [content.get("__file__") or "/", *(content.get("__path__") or ())]
    return any(Path(path).absolute().is_relative_to(directory) for path in paths)


@dataclass
class CommandResult:
    returncode: int
    stdout: str
    stderr: str
    directory: Path
    diagnostics: list | None = None  # those that were logged; None for a run in another process

    @property
    def codes(self):
        return [diagnostic.code for diagnostic in self.diagnostics]

    @property
    def warnings(self):
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == logging.WARNING]

    def read_table(self, name):
        return read_csv(self.directory / f"{name}.csv")

    def read_rows_by_tracker(self, name="summary"):
        return {row["tracker"]: row for row in self.read_table(name)}

    def read_aor(self):
        return {name: float(row["aor"]) for name, row in self.read_rows_by_tracker().items()}

    @property
    def message_lines(self):
        """The lines on stderr, without the progress lines that only a slow job prints."""
        return [line for line in self.stderr.splitlines() if not re.match(r"\w+ing: \S+ of \S+ frames", line)]

    @property
    def tracked_count(self):
        return int(re.search(r"(\d+) tracked now", self.stderr)[1])

    @property
    def error(self):
        """The one line that a command prints when it refuses its input."""
        assert self.returncode == 1, self.stdout + self.stderr
        (line,) = self.stderr.splitlines()
        return line


class Workspace:
    """A working directory, in which `run` is `python run.py`."""

    def __init__(self, path):
        self.path, self.job_count = path, 0

    def write_plugin(self, name, source):
        return write_lines(self.path / "plugins" / f"{name}.py", "import sotlab", dedent(source))

    def write_stepping_plugin(self, name, body, preamble=""):
        """Write a plugin whose tracker `name` derives from `Stepping` and has the class `body`."""
        head = f'@sotlab.register("tracker", "{name}")\nclass Mine(Stepping):'
        parts = (
            "import json, os, sys, time",
            STALL_SOURCE,
            dedent(preamble),
            STEPPING_TRACKER_SOURCE,
            head,
            indent(dedent(body), "    "),
        )
        return self.write_plugin(name, "\n".join(parts))

    def run_script(self, source, in_process=True, **options):
        """Return the lines that `source` prints. In it, `aor(trackers)` evaluates on `write_videos`."""
        helper = """
            import pathlib, sys, sotlab

            def aor(trackers, **options):
                scores = sotlab.evaluate(pathlib.Path("videos"), trackers, measures="aor", **options)
                assert not scores.problems, scores.problems
                values = [round(value, 3) for value in scores.totals["aor"]]
                print(*values, "tracked", scores.runs.tracked_count)
        """
        path = write_lines(self.path / "script.py", dedent(helper), dedent(source))
        if in_process and not options:
            return call_script(runpy.run_path, str(path), [], self.path)[1].splitlines()
        process = subprocess.run(
            [sys.executable, path], cwd=self.path, capture_output=True, text=True, **options
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout.splitlines()

    def write_videos(self, count=3, length=8):
        for index in range(count):
            write_moving_square(self.path / "videos" / f"clip{index}", length, seed=index)
        return "dataset=folder", "dataset.root=videos"

    def _prepare_arguments(self, overrides):
        self.job_count += 1
        return [*map(str, overrides), *(f"hydra.{mode}.dir=out{self.job_count}" for mode in ("run", "sweep"))]

    def start(self, *overrides, **options):
        """Start `python run.py` as a process, with `options` for `Popen`."""
        return subprocess.Popen(
            [sys.executable, str(ROOT / "run.py"), *self._prepare_arguments(overrides)],
            cwd=self.path,
            env=build_environment(self.path) | options.pop("env", {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            **options,
        )

    def run_unchecked(self, *overrides, in_process=True, **options):
        """Run the command line to its end. Settings that act when an interpreter starts get a process."""
        variables = options.get("env", {})
        if in_process and options.keys() <= {"env"} and "PYTHONPATH" not in variables:
            with capture_diagnostics() as diagnostics:
                returncode, stdout, stderr = call_main(
                    self._prepare_arguments(overrides), self.path, variables
                )
        else:
            process = self.start(*overrides, **options)
            stdout, stderr = process.communicate(timeout=600)
            returncode, diagnostics = process.returncode, None
        return CommandResult(returncode, stdout, stderr, self.path / f"out{self.job_count}", diagnostics)

    def run(self, *overrides, **options):
        result = self.run_unchecked(*overrides, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def list_stored_runs(self, store="outputs/store"):
        return sorted((self.path / store).glob("*/*.txt"))
