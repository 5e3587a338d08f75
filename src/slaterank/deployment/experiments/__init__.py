"""A deployment's A/B tests. `daily` sums each day, and one read-out serves `status`, the report and `abtest`."""
