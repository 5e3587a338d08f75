"""A log to statistics and encoded shards. Each stage is a set of tasks for an executor.

parse → regroup → count → merge → encode. Only the last two depend on the log as a whole, so a new day is parsed,
regrouped and counted alone.
"""
