"""What all training has in common: the loop, the recipes, augmentation, distributed runs and checks for leakage."""
