"""What training learned about the log as a whole, and which derived inputs the model has as a result."""

from pydantic import BaseModel


class ShownOrder(BaseModel):
    """A linear guess at the live ranker's slot for an item, from its coded numbers. See `derived/relative.py`."""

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

    priors: list[float] = []  # each target's rate
    slot_rates: list[list[float]] = []  # [slots, targets]
    order_leaks: bool = False  # the row order gave the label away, so it is ignored in scoring too
    position_base: int | None = None  # the position of the top slot, if the log has pages that start further down
    in_upstream_order: bool = False  # the slot and the upstream rank could not be told apart
    shuffle_clicks: list[list[float]] = []  # `ShuffleCounts` of all the days so far
    shuffle_pages: list[list[float]] = []
    shown_order: ShownOrder | None = None
    half_life: float = 0  # of rates and distributions, in days
    last_day: int | None = None  # that the rates have counted
