"""All that is particular to earlier formats. The rest of the package knows only the current one."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from slaterank.config import Config, changed
from slaterank.features.encoder import Encoder
from slaterank.features.text.terms import FOLDING
from slaterank.io.arrays import Buffer
from slaterank.model.migrations import v1, v2, v3, v4
from slaterank.model.migrations.encoders import upgrade_encoder_files
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)

T = TypeVar("T")


def upgrade_files(version: int, files: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
    """A model folder's files, as the current format would hold them."""
    if version <= 1:
        files = v1.upgrade_files(files)
    if version <= 2:
        files = v2.upgrade_files(files)
    if version <= 3:
        files = upgrade_encoder_files(v3.upgrade_files(files))
    if version <= 4:
        files = v4.upgrade_files(files)
    return files


def upgrade_ranker(version: int, ranker: Ranker) -> None:
    """What can only be made from the opened model."""
    prices = ranker.corrections.prices
    if version <= 3:
        prices.evidence = v3.price_evidence(ranker.encoder)
    if version <= 4:
        prices.evidence = {name: v4.price_evidence(stored) for name, stored in prices.evidence.items()}
    ranker.sample = ranker.sample or v1.made_up_rows(ranker.encoder.layout)


def upgrade_checkpoint(progress: dict[str, Any], tensors: dict[str, T]) -> tuple[dict[str, Any], dict[str, T]]:
    if progress["format"] == 1:
        progress = v1.upgrade_progress(progress)
        tensors = v1.renamed(tensors)
    if progress["format"] == 2:
        progress, tensors = v2.upgrade_checkpoint(progress, tensors)
    if progress["format"] == 3:
        progress, tensors = v3.upgrade_checkpoint(progress, tensors)
    if progress["format"] == 4:
        progress = progress | {"format": 5}
    return progress, tensors


def upgrade_prepared_settings(version: int, settings: dict[str, Any], config: Config) -> dict[str, Any]:
    return v4.prepared_settings(settings, config) if version <= 4 else settings


class ResumedRun(Protocol):
    first_format: int  # that the run began in, which fixes its network
    residual: bool


def config_as_of(version: int, config: Config) -> Config:
    """As a run that began in that format was named by it."""
    return v4.config_as_it_was(config) if version <= 4 else config


def config_to_resume(run: ResumedRun, config: Config, tensors: Mapping[str, Any]) -> Config:
    """A config of format 1 has no `model.residual`, and meant the form without it."""
    if run.first_format <= 4:
        config = v4.config_to_resume(config, tensors)
    return config if "residual" in config.model.model_fields_set else changed(config, model={"residual": run.residual})


def encoder_to_resume(run: ResumedRun, encoder: Encoder, tensors: Mapping[str, Any]) -> Encoder:
    """The encoder with the inputs that a run had, which began in that format."""
    statistics = encoder.statistics
    if run.first_format <= 4:
        statistics = v4.checkpoint_statistics(statistics)
    if run.first_format <= 2:
        statistics = v2.checkpoint_statistics(statistics, tensors)
    if run.first_format <= 1:
        statistics = statistics.model_copy(update={"likeness_features": []})  # it had no likeness inputs
    return encoder.changed(encoder.config, statistics)


def folding_to_resume(run: ResumedRun) -> int:
    return 1 if run.first_format <= 2 else FOLDING


def warn_of_first_warm_start(start: Ranker) -> None:
    """Models of formats 1 and 2 have not recorded what they decided about their inputs."""
    if not start.encoder.statistics.decided_features:
        log.warning(
            "The earlier model is of an earlier release. This run decides on its inputs once more, and gives it"
            " the prior on the upstream rank, so its pages may differ more than on other days."
        )
