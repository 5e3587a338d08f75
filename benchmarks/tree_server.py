"""A plain server of a forest: it parses the request, fills a matrix, scores it, and answers with the best."""

import argparse
from pathlib import Path

import lightgbm as lgb
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json


def create_app(forest: Path, catalogue: Path) -> FastAPI:
    """`catalogue` has each item's inputs in the row of its id, and the names of the numbers, which come first."""
    booster = lgb.Booster(model_file=forest)
    with np.load(catalogue) as arrays:
        inputs = arrays["inputs"]
        names = arrays["names"].tolist()
    app = FastAPI()

    @app.post("/rank")
    async def rank(request: Request) -> Response:
        body = from_json(await request.body(), cache_strings="keys")
        items = body["items"]
        x = inputs[[item["item_id"] for item in items]]
        for at, name in enumerate(names):
            x[:, at] = [item[name] for item in items] if name in items[0] else body["context"].get(name) or np.nan
        scores = booster.predict(x, num_threads=1)
        page = [
            {"item_id": items[at]["item_id"], "score": scores[at]} for at in np.argsort(-scores)[: body["page_size"]]
        ]
        return Response(to_json({"items": page}), media_type="application/json")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forest", type=Path)
    parser.add_argument("catalogue", type=Path)
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    app = create_app(arguments.forest, arguments.catalogue)
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning", timeout_keep_alive=75)
