"""Sending a run's config, curves and final metrics to TensorBoard or MLflow."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from slaterank.config import Config
from slaterank.errors import ConfigError
from slaterank.io.storage import Place
from slaterank.model.storing import config_to_yaml
from slaterank.training.checkpoint import beside

log = logging.getLogger(__name__)

Track = Literal["tensorboard", "mlflow"]
Figures = Mapping[str, float | None]


class Tracker:
    """The base class sends nothing."""

    def __init__(self) -> None:
        self._has_failed = False

    def send(self, section: str, figures: Figures, step: int) -> None:
        """After a failure only the final figures are tried, since each attempt may wait for a long time."""
        if self._has_failed and section != "final":
            return
        with self.going_on():
            for name, value in figures.items():
                if value is not None:
                    self._send_one(f"{section}/{name.replace('@', '_at_')}", value, step)

    @contextmanager
    def going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever is wrong with the tracker, the model matters more
            if not self._has_failed:
                log.warning(f"The tracker cannot be reached, and training goes on without it: {error}")
            self._has_failed = True

    def _send_one(self, name: str, value: float, step: int) -> None:
        """One point of one curve."""

    def close(self, succeeded: bool) -> None:
        """Flush what is left."""


class _TensorBoard(Tracker):
    def __init__(self, config: Config, out: Place | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__()
        self._writer = SummaryWriter(str(beside(out, "tensorboard")) if isinstance(out, Path) else None)
        self._writer.add_text("config", f"```yaml\n{config_to_yaml(config).decode()}```")
        log.info(f"TensorBoard events go to {self._writer.log_dir}.")

    def _send_one(self, name: str, value: float, step: int) -> None:
        self._writer.add_scalar(name, value, step)

    def close(self, succeeded: bool) -> None:
        self._writer.close()


class _MLflow(Tracker):
    """It goes to MLFLOW_TRACKING_URI, or else to `mlruns` in the working folder."""

    def __init__(self, config: Config, out: Place | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        import mlflow

        super().__init__()
        self._mlflow = mlflow
        self._run = None
        if not mlflow.is_tracking_uri_set():
            mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())
        sections = {"model": config.model, "train": config.train}
        with self.going_on():
            self._run = mlflow.start_run(run_name=out.name if out else None, nested=mlflow.active_run() is not None)
            mlflow.log_params({f"{name}.{key}": value for name, section in sections.items() for key, value in section})
            mlflow.log_text(config_to_yaml(config).decode(), "config.yaml")

    def _send_one(self, name: str, value: float, step: int) -> None:
        if self._run:
            self._mlflow.log_metric(name, value, step)

    def close(self, succeeded: bool) -> None:
        if self._run:
            self._mlflow.end_run("FINISHED" if succeeded else "FAILED")


@contextmanager
def open_tracker(kind: Track | None, config: Config, out: Place | None) -> Iterator[Tracker]:
    trackers = {"tensorboard": _TensorBoard, "mlflow": _MLflow}
    if kind is not None and kind not in trackers:
        raise ConfigError(f"--track must be tensorboard or mlflow, not {kind!r}.")
    try:
        tracker = trackers[kind](config, out) if kind else Tracker()
    except ImportError:
        package = "mlflow-skinny" if kind == "mlflow" else kind
        raise ConfigError(f"--track {kind} needs the `{kind}` extra: pip install {package}") from None
    succeeded = False
    try:
        yield tracker
        succeeded = True
    finally:
        with tracker.going_on():
            tracker.close(succeeded)
