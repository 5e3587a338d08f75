"""A deployment's days as an A/B test."""

import logging

import numpy as np

from slaterank.config.policy import MAIN
from slaterank.deployment.layout import Deployment
from slaterank.deployment.status import sound_days
from slaterank.errors import DataError
from slaterank.evaluation.abtest import Design
from slaterank.io.reading import Fetched, Split
from slaterank.logs.roles import ARM

log = logging.getLogger(__name__)

_SHARE_STEP = 0.05  # by which the treated share of a day's pages differs, beyond its noise, once it was changed
_STANDARD_ERRORS = 6  # of pages, which come in clusters


def as_test(deployment: Deployment, given: Design) -> tuple[Fetched, Design]:
    """The sound days since the arms' shares last changed. What `given` leaves empty comes from the deployment."""
    config = deployment.config()
    roles = config.columns
    days = sound_days(deployment.state())
    treatment = given.treatment or [MAIN]
    others = [arm for day in reversed(days.values()) for arm in day.arms if arm not in treatment]
    control = given.control or others[:1]
    pages = {
        name: [sum(day.arms[arm].pages for arm in arms if arm in day.arms) for arms in (control, treatment)]
        for name, day in days.items()
    }
    tested = _latest_steady_days({name: counts for name, counts in pages.items() if all(counts)})
    if not tested:
        raise DataError(
            f"{deployment.place} has no good day with both arms yet. `daily` joins a day once it has closed."
        )
    log.info(f"The test is read on {len(tested)} days, from {tested[0]} to {tested[-1]}.")

    arms = deployment.policy().arms
    shares = {MAIN: 1 - sum(arm.share for arm in arms.values())} | {name: arm.share for name, arm in arms.items()}
    planned = tuple(sum(shares.get(arm, 0) for arm in arms) for arms in (control, treatment))
    is_running = all(planned) and tested[-1] == max(days)
    units = [given.unit] if given.unit else [name for name in (roles.visitor, roles.user, roles.page) if name]
    first, last = config.labels[0], config.labels[-1]
    usual_metrics = [*(["gmv"] if roles.price else []), *config.labels, *([f"{last}/{first}"] if first != last else [])]
    design = Design(
        units[0],
        given.bucket or ARM,
        control,
        treatment,
        given.metrics or usual_metrics,
        given.before,
        given.by,
        given.shares or ((planned[0], planned[1]) if is_running else None),
        other_units=units[1:],
        drops_movers=True,
    )
    return Fetched(str(deployment.logs), [Split(deployment.log_file(day)) for day in tested]), design


def _latest_steady_days(pages: dict[str, list[int]]) -> list[str]:
    steady: list[str] = []
    for name in reversed(pages):
        control, treated = pages[name]
        so_far = np.sum([pages[day] for day in steady or [name]], axis=0)
        noise = _STANDARD_ERRORS * 0.5 / np.sqrt(control + treated)
        if abs(treated / (control + treated) - so_far[1] / so_far.sum()) > max(_SHARE_STEP, noise):
            break
        steady.insert(0, name)
    return steady
