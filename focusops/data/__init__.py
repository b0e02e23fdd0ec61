"""Image and label readers, and training augmentation. Requires the `train` extra."""
