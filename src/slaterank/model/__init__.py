"""The user's model: scoring files and requests, its folder on disk, and export."""
