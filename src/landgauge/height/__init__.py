"""The canopy height model (SatelliteCalculator): its data, training, evaluation, prediction and export."""
