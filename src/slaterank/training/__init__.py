"""Training: preparing a log, the loop and its losses, checkpoints, processes, and ablation runs."""
