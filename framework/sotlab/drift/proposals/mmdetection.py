"""Any mmdetection model as a proposal source; by default the thesis's GA-RPN (Wang et al. 2019)."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from sotlab.boxes import FloatArray, Image, convert_corners
from sotlab.inference.weights import WeightFile
from sotlab.trackers.base import Component
from sotlab.utils.clock import pause_timer
from sotlab.utils.errors import InputError
from sotlab.utils.validation import PositiveInt
from sotlab.worker.ipc import RemoteError, activate_environment, call_remote, find_python, start_process
from sotlab.worker.model_cache import load_immutable_once
from sotlab.worker.tracing import journal

GA_RPN_CONFIG = "guided_anchoring/ga-rpn_r50-caffe_fpn_1x_coco.py"
GA_RPN_NAME = "ga_rpn_r50_caffe_fpn_1x_coco_20200531-899008a6.pth"
GA_RPN_URL = "https://download.openmmlab.com/mmdetection/v2.0/guided_anchoring/ga_rpn_r50_caffe_fpn_1x_coco"
GA_RPN_WEIGHTS = WeightFile(GA_RPN_NAME, f"{GA_RPN_URL}/{GA_RPN_NAME}")
SERVER_MODULE = "sotlab.worker.mmdetection_server"


@dataclass(kw_only=True)
class MMDetection(Component):
    """`config` is a file, or a path within mmdetection's own configs.

    Without a `checkpoint`, GA-RPN's is found under `weights_root` or downloaded. With a `size`, the image's
    longer side is scaled to it, instead of the config's scale. The model runs in a separate process,
    under the interpreter `python`.
    """

    config: str = GA_RPN_CONFIG
    checkpoint: str | None = None
    size: Annotated[int, Meta(ge=32)] | None = None
    max_proposals: PositiveInt = 20
    device: str = "cpu"
    python: str | Path | None = None
    weights_root: str = "weights"

    @classmethod
    def weight_files(cls, **params: Any) -> list[Path]:
        source = cls(**params)
        source.connect()  # a broken environment or a wrong checkpoint stops the job before any tracking
        return [source.find_checkpoint()]

    def find_checkpoint(self) -> Path:
        """Return the path of `checkpoint`, or of GA-RPN's weights, which are downloaded if missing."""
        if self.checkpoint is None:
            if self.config != GA_RPN_CONFIG:
                raise InputError(f"config={self.config} needs its weights; set proposals.checkpoint=FILE")
            return GA_RPN_WEIGHTS.fetch(self.weights_root)
        checkpoint = Path(self.checkpoint).expanduser()
        if not checkpoint.is_file():
            raise InputError(f"proposals.checkpoint={checkpoint} is not a file; give a local checkpoint")
        return checkpoint

    def connect(self) -> "DetectorClient":
        """Return the client of the loaded model, which starts once per process."""
        # mmengine pickles its own classes into checkpoints. The user's file is trusted, as their config is
        # code too; the one that sotlab downloads is not.
        checkpoint, is_trusted = str(self.find_checkpoint()), self.checkpoint is not None
        return _get_client(self.python, self.config, checkpoint, self.size, self.device, is_trusted)

    def propose(self, image: Image) -> FloatArray:
        return convert_corners(np.reshape(self.connect().detect(image, self.max_proposals), (-1, 4)))


class DetectorClient:
    """Calls `mmdetection_server.Detector` under `python`. It restarts a server that has exited."""

    def __init__(self, python: str | Path | None, load_arguments: tuple[Any, ...]) -> None:
        self._python, self._load_arguments, self._cwd = find_python(python), load_arguments, Path.cwd()
        self._start_server()

    def detect(self, image: Image, count: int) -> list[list[float]]:
        """Return the corners of the `count` best boxes in `image`."""
        if self._process.poll() is not None:
            with pause_timer():
                self._start_server()
        try:
            return call_remote(self._connection, self._process, "detect", image.tobytes(), image.shape, count)
        except RemoteError as error:
            raise RemoteError(f"mmdetection: {error.reason}", error.details) from None

    def _start_server(self) -> None:
        with journal.suspend_tracing():
            environment = activate_environment(self._python, dict(os.environ))
            process, connections = start_process(self._python, SERVER_MODULE, env=environment, cwd=self._cwd)
        self._process, self._connection = process, connections[0]
        weakref.finalize(self, _stop_server, process)
        try:
            call_remote(self._connection, process, "load", *self._load_arguments)
        except RemoteError as error:
            raise InputError(f"proposals=mmdet did not load under {self._python}: {error.reason}") from None


def _stop_server(process: Popen) -> None:
    process.kill()
    process.wait()


@load_immutable_once
def _get_client(python: str | Path | None, *load_arguments: Any) -> DetectorClient:
    return DetectorClient(python, load_arguments)
