"""What training learned about the log as a whole, and which derived inputs the model has as a result."""

from pydantic import BaseModel

from slaterank.features.rank_prior import RankPrior, SlotRegression


class Statistics(BaseModel):
    varying_features: list[str] = []  # they differ within a page
    catalogue_features: list[str] = []  # the catalogue supplies them
    rate_features: list[str] = []  # they have label rates
    query_features: list[str] = []  # texts that belong to the page
    searched_features: list[str] = []  # what the queries are matched with
    likeness_features: list[str] = []  # compared with the rest of the candidates
    pair_effect_features: list[str] = []  # categories with a table of pair effects
    factor_features: list[str] = []  # categories, tags and texts in the product term
    cooccurrence_features: list[str] = []  # histories that each candidate is compared with
    vector_pairs: list[tuple[str, str]] = []  # a page's vector, and an item's of the same size
    cross_group: str = "@crosses"  # that the inputs of those two join

    decided_features: list[str] = []  # a warm start keeps what was decided about these

    priors: list[float] = []  # each target's rate
    slot_rates: list[list[float]] = []  # [slots, targets]
    slot_rows: list[float] = []  # behind those rates
    new_share: float = 1  # of those rows, that the latest log brought
    order_leaks: bool = False  # the row order gave the label away, so it is ignored in scoring too
    position_base: int | None = None  # the position of the top slot, if the log has pages that start further down
    in_upstream_order: bool = False  # the slot and the upstream rank could not be told apart
    assumed_examination: list[float] = []  # θ as first assumed on such a log. It stands until shuffles measure it
    shuffle_clicks: list[list[float]] = []  # `ShuffleCounts` of the days so far, faded
    shuffle_pages: list[list[float]] = []
    surface_shuffles: dict[str, tuple[list[list[float]], list[list[float]]]] = {}  # those two, per surface
    rank_prior: RankPrior | None = None
    slot_regression: SlotRegression | None = None  # in place of that prior
    half_life: float = 0  # of rates and distributions, in days
    last_day: int | None = None  # that the rates have counted
