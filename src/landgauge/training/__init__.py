"""What all training shares: the loop, presets, metrics, augmentation and distributed runs."""
