"""Users' and items' current values, and users' latest events: in SQLite or in Redis."""

from slaterank.errors import ConfigError
from slaterank.store.protocol import Store


def open_store(where: str) -> Store:
    """It connects when it is first used."""
    scheme, is_url, _ = where.partition("://")
    if not is_url:
        from slaterank.store.sqlite import SqliteStore

        return SqliteStore(where)
    if scheme not in ("redis", "rediss"):
        raise ConfigError(f"A store is a local file, or a redis:// or rediss:// URL, and not {scheme}://.")
    try:
        from slaterank.store.redis import RedisStore
    except ImportError:
        raise ConfigError("A Redis store needs the `redis` extra: pip install redis") from None
    return RedisStore(where)
