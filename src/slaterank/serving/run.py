"""Starting uvicorn, with one worker or several."""

import logging
import os
import signal
import socket
import tempfile

import uvicorn
from fastapi import FastAPI
from pydantic import TypeAdapter

from slaterank.errors import ConfigError
from slaterank.serving.app import create_app
from slaterank.serving.current import Current, Settings

log = logging.getLogger(__name__)

_HANDOVER = "SLATERANK_WORKER_SETTINGS"
_GRACE_SECONDS = 30


def serve(settings: Settings, host: str, port: int, workers: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    with tempfile.TemporaryDirectory() as shared:
        if workers == 1:
            app: FastAPI | str = create_app(settings)
        else:
            Current(settings)  # a broken model is reported once, here, and not by each worker in turn
            os.environ.update(
                {_HANDOVER: TypeAdapter(Settings).dump_json(settings).decode(), "PROMETHEUS_MULTIPROC_DIR": shared}
            )
            app = f"{__name__}:worker_app"
        log.info(f"Serving {settings.model} on http://{host}:{port}")
        signal.signal(
            signal.SIGTERM, lambda *_: None
        )  # uvicorn drains, then passes the signal on: that is a clean exit
        uvicorn.run(
            app,
            host=host,
            port=port,
            workers=workers,
            factory=workers > 1,
            log_level="warning",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            timeout_worker_healthcheck=60,
        )


def worker_app() -> FastAPI:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slaterank").setLevel(logging.INFO)
    return create_app(TypeAdapter(Settings).validate_json(os.environ[_HANDOVER]))
