"""The canopy height model (SatelliteCalculator), from its labels to its maps.

Data: `pairs` matches imagery with height rasters, `point_labels` or `open_canopy`, and `samples` cuts them into crops.
Training: `train` is the command, `configure` chooses the network, `training_job` has the loss and the steps, and
`validation` holds blocks out and measures the model's errors.
Use: `compatibility` judges imagery, `predict` runs the model, and `evaluate` scores it by `metrics`.
Exchange: `export_onnx` writes the model, and `export_pairs` its data, for other software.

The network's layers are in `landgauge.models.calculator`.
"""
