"""What training learned about the log as a whole, and which derived inputs the model has as a result."""

from pydantic import BaseModel

from slaterank.features.rank_prior import RankPrior


class ShownOrder(BaseModel):
    """What a model of format 2 has in place of a `RankPrior`: a regression of the slot on the coded numbers."""

    length: int  # of the longest logged page
    weights: dict[str, float]
    noise: float


class Statistics(BaseModel):
    # Features, by name.
    varying: list[str] = []  # they differ within a page
    listed: list[str] = []  # the catalogue supplies them
    rated: list[str] = []  # they have label rates
    queries: list[str] = []  # texts that belong to the page
    searched: list[str] = []  # what the queries are matched with
    likened: list[str] = []  # compared with the rest of the candidates
    paired: list[str] = []  # categories with a table of pair effects

    settled: list[str] = []  # a warm start decides nothing anew about these

    priors: list[float] = []  # each target's rate
    slot_rates: list[list[float]] = []  # [slots, targets]
    slot_rows: list[float] = []  # behind those rates
    new_share: float = 1  # of those rows, that the latest log brought
    order_leaks: bool = False  # the row order gave the label away, so it is ignored in scoring too
    position_base: int | None = None  # the position of the top slot, if the log has pages that start further down
    in_upstream_order: bool = False  # the slot and the upstream rank could not be told apart
    assumed_examination: list[float] = []  # θ as first assumed on such a log. It stands until shuffles measure it
    shuffle_clicks: list[list[float]] = []  # `ShuffleCounts` of all the days so far
    shuffle_pages: list[list[float]] = []
    shown_order: ShownOrder | None = None
    rank_prior: RankPrior | None = None
    half_life: float = 0  # of rates and distributions, in days
    last_day: int | None = None  # that the rates have counted
