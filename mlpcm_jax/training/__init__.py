"""The loop, checkpoints and logs for any `Stage`. It imports no model."""
