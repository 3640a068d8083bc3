"""Plans that train and compare many models, behind `landgauge benchmark`."""
