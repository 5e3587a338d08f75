"""The one reader of a shop's events, items and users, for `join`, `push`, the server's routes and `daily`."""
