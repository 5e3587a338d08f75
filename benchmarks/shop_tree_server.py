"""A plain server of a shop's best trees. They earn what they do with slaterank's inputs, so its encoder makes those."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json

import slaterank as sr
from benchmarks.tree_pages import Candidates
from benchmarks.trees import Table
from slaterank.features.block import RequestReader
from slaterank.io.notation import Notation


def create_app(model: Path, trees: Path, name: str) -> FastAPI:
    encoder = sr.load(model).internal.encoder
    reader = RequestReader(encoder.parsers, Notation())
    features, variants = pickle.loads(trees.read_bytes())
    peer, _, rule = variants[name]
    app = FastAPI()

    @app.post("/rank")
    async def rank(request: Request) -> Response:
        body = from_json(await request.body(), cache_strings="keys")
        items = body["items"]
        encoded = encoder.encode(reader.block(body["context"], items, str))
        x = features.engineered(Table(encoded.inputs, np.array([len(items)])))
        rows = np.arange(len(items))[None]
        prices = encoded.money["gmv"][rows]
        candidates = Candidates(encoder.layout, encoded.inputs.take(rows), x, prices, rows >= 0, body["page_size"])
        (page,) = candidates.placed(candidates.logits(peer), rule, candidates.real, prices)
        answer = {"items": [{"item_id": items[at]["item_id"]} for at in page]}
        return Response(to_json(answer), media_type="application/json")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("trees", type=Path)
    parser.add_argument("name")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    app = create_app(arguments.model, arguments.trees, arguments.name)
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning", timeout_keep_alive=75)
