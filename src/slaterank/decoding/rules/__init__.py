"""Business rules: what each allows, how they are combined, and the look-ahead that meets them all."""
