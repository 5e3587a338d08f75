"""One folder that holds a shop's whole loop. `layout` and `state` need no torch, since the server reads them."""
