"""Batched tracking of many sequences inside Lightning's predict loop."""

import atexit
import gc
import logging
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from sotlab.inference.batching import BatchItem, RequestBatch, is_out_of_memory
from sotlab.inference.devices import NO_GPU_MESSAGE, DeviceConfig
from sotlab.inference.frames import FrameUploader
from sotlab.structures.steps import Request, run_torch_batch
from sotlab.utils.clock import TRACKING, report_activity
from sotlab.utils.errors import InputError
from sotlab.utils.processes import pause_garbage_collection

with pause_garbage_collection():
    import torch
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from sotlab.inference.tensor_backend import free_device_buffers

atexit.register(gc.unfreeze)  # Triton, which Lightning imports, prints its frozen objects as leaks


def run_batched_in_lightning(
    items: Iterable[BatchItem], devices: DeviceConfig, uploader: FrameUploader | None = None
) -> None:
    """Run `items`, at most `devices.batch_size` at a time, on the one device visible to this process.

    A network's exception is thrown into the items that caused it, which must catch it.
    On a CUDA device, `uploader` is enabled until the memory runs out.
    """
    if devices.kind == "cuda" and not torch.cuda.is_available():  # only a tracker's environment has CUDA
        raise InputError(NO_GPU_MESSAGE.format("CUDA GPU"))
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), closing(RequestBatch(items, devices.batch_size)) as batch:
        warnings.filterwarnings("ignore", module=r"lightning\b")
        trainer = Trainer(
            accelerator=devices.kind,
            devices=1,
            precision=devices.precision,  # type: ignore[arg-type]
            plugins=[LightningEnvironment()],  # workers are independent, even under Slurm
            callbacks=[_SignalHandlerRestorer()],
            inference_mode=False,
            barebones=True,
        )
        if uploader is not None and trainer.strategy.root_device.type == "cuda":
            uploader.enable(trainer.strategy.root_device)
        loader = _RequestLoader(batch)
        try:
            trainer.predict(_BatchModule(loader, uploader), loader, return_predictions=False)
        finally:  # Lightning's teardown frees the cuBLAS workspaces, whose addresses the graphs hold
            free_device_buffers()


class _RequestLoader:
    """Resumes the runs of `batch` with `results`. Each takes a decoded frame, and puts it in a request."""

    def __init__(self, batch: RequestBatch) -> None:
        self.batch = batch
        self.results: dict[BatchItem, Any] = {}

    def __len__(self) -> int:
        return sys.maxsize  # without a length, Lightning would fetch a batch before the last one has run

    def __iter__(self) -> Iterator[RequestBatch]:
        while True:
            # Tracker code runs as it does unbatched: without autocast, and with gradients for learning.
            with torch.enable_grad(), report_activity(TRACKING):
                self.batch.advance(self.results)
            if not self.batch.pending:
                return
            self.results = {}
            yield self.batch


class _BatchModule(LightningModule):
    """Each step executes all pending requests of `loader`, on the trainer's device and in its precision."""

    def __init__(self, loader: _RequestLoader, uploader: FrameUploader | None) -> None:
        super().__init__()
        self._loader, self._uploader = loader, uploader

    def predict_step(self, batch: RequestBatch, *_: Any) -> dict[BatchItem, Any]:
        with report_activity(TRACKING):
            self._loader.results = batch.execute_requests(self._run_requests)
        return self._loader.results

    def _run_requests(self, requests: list[Request]) -> list[Any]:
        try:
            return run_torch_batch(requests, self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error) or self._uploader is None or self._uploader.device is None:
                raise
            self._uploader.disable()
        return run_torch_batch(requests, self.device)


class _SignalHandlerRestorer(Callback):
    """Stops Lightning from ignoring SIGTERM, and from turning Ctrl-C into an exit that ignores the next."""

    def __init__(self) -> None:
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def on_predict_start(self, *_: Any) -> None:
        for number, handler in self.handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            self.on_predict_start()
            raise exception
