"""Tasks: the samples of an archive with labels and a split, and the audit of that split."""
