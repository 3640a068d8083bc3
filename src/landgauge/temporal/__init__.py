"""Models that learn from an archive (ChronoEarth): pretraining, fine-tuning, scoring and class maps."""
