"""Re-rank a search engine's hits, page through them with a fallback on their own order, and post the events."""

import logging
import time
import uuid

import httpx

log = logging.getLogger(__name__)

RETRY_SECONDS = (0, 0.2, 1, 5)  # before each try


class Results:
    """One search of one shopper. Put `page_id` in the click events of all its pages."""

    def __init__(self, client: httpx.Client, context: dict, hits: list[dict]) -> None:
        """`client` has the server's URL, its key and a short timeout. The hits have an `item_id`, best first."""
        self.page_id = uuid.uuid4().hex
        self._client = client
        self._context = context
        self._hits = hits
        self._shown: list[dict] = []

    def next_page(self, size: int = 24) -> list[dict]:
        shown_ids = [hit["item_id"] for hit in self._shown]
        left = {hit["item_id"]: hit for hit in self._hits if hit["item_id"] not in shown_ids}
        # All hits are sent each time, so that each keeps its upstream rank.
        request = {"context": self._context, "items": self._hits, "shown": shown_ids}
        try:
            answer = self._client.post("/rank", json=request | {"page_id": self.page_id, "page_size": size})
            page = [left[entry["item_id"]] for entry in answer.raise_for_status().json()["items"]]
        except httpx.HTTPError as error:
            log.warning(f"The hits keep the search engine's order, and no rule applies: {error}")
            page = list(left.values())[:size]
        self._shown += page
        return page


def post_events(client: httpx.Client, events: list[dict]) -> None:
    """Call it off the shopper's path. A retry counts once, so it is safe after a timeout.

    A 422 refuses the whole batch for one bad event. Its halves are then sent apart, so that only that one is lost.
    """
    for pause in RETRY_SECONDS:
        time.sleep(pause)
        try:
            answer = client.post("/events", json={"events": events})
        except httpx.TransportError:
            continue
        if answer.status_code == httpx.codes.UNPROCESSABLE_ENTITY and len(events) > 1:
            post_events(client, events[: len(events) // 2])
            post_events(client, events[len(events) // 2 :])
        elif answer.is_client_error:
            log.error(f"{len(events)} events are refused: {answer.text}")
        if not answer.is_server_error:
            return
    log.error(f"{len(events)} events could not be posted. Keep them, and send them later.")


if __name__ == "__main__":
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=0.2) as server:
        results = Results(server, {"user_id": 5, "query": "kettle"}, [{"item_id": at} for at in range(60)])
        page = results.next_page()
        print([hit["item_id"] for hit in page])
        click = {"label": "click", "user_id": 5, "item_id": page[0]["item_id"], "page_id": results.page_id}
        post_events(server, [click | {"time": time.time()}])
