"""What a model holds beside its encoder: the record of its training, and either its weights or its exported graphs."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from slaterank.io.arrays import Arrays, Buffer
from slaterank.model.seen import SeenPages


class Record(BaseModel):
    """How a model was trained."""

    run: str = ""  # names the config and the data
    parameters: int = 0  # id tables aside
    steps: list[dict[str, float | None]] = []  # the training curve
    rounds: list[dict[str, float | None]] = []  # validation after each epoch, or each day before it was trained on
    validation: dict[str, float | None] = {}  # of the weights that were kept
    energy: dict[str, float] = {}  # each group's running RMS
    gates: dict[str, float] = {}  # how open each gate is, on average
    missing_rates: dict[str, float] = {}  # per feature, for the warnings of drift
    unknown_rates: dict[str, float] = {}
    int8: bool = False
    shortlist: int = 0  # that a deployment's export was checked with, and that its server uses
    competition: dict[str, tuple[float, float]] = {}  # per label: λ as the shuffles measured it, and its standard error


@dataclass
class TrainingState:
    """What only a trained folder holds. An exported one has graphs in its place."""

    weights: Arrays
    optimiser: Arrays = field(default_factory=dict)
    running_sums: Arrays = field(default_factory=dict)  # that a warm start continues: input moments, pair residuals
    seen: SeenPages = field(default_factory=SeenPages)


@dataclass
class Export:
    """What an exported folder holds in place of the PyTorch weights."""

    graphs: dict[str, Buffer]
    tables: Arrays  # each feature's id embeddings
    step_weights: Arrays  # the decoder's, for the compiled module
