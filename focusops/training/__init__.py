"""Training, evaluation and checkpoints. Requires the `train` extra."""
