"""Statistics fitted on training pages, and the one encoder that turns pages into arrays."""
