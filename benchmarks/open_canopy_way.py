"""A model run as Open-Canopy runs its own: MODEL SCENE OUTPUT.

224-pixel windows at a stride of 112, of which the centres are kept, in plain float32 on all cores. Reading, the
other variables and writing are landgauge's, so only the way of running the network differs.
"""

import sys
from pathlib import Path

import torch

import landgauge
from landgauge.carbon.biomass import Biomass
from landgauge.height.predict import PredictedHeights, Predictor
from landgauge.mapping.map_scenes import select_variables
from landgauge.mapping.mapper import Mapper
from landgauge.models.inference import WindowedNetwork
from landgauge.models.spec import Tiling
from landgauge.models.storage import load_network


class OneBatchAtATime(PredictedHeights):
    block_shape = (1792, 1792)  # a multiple of both 112 and a tile, so that no window is run twice


network, description = load_network(Path(sys.argv[1]), "height")
tiling = Tiling(stride=112, margin=56, fixed=True)
windowed = WindowedNetwork(network, tiling, torch.device("cpu"), torch.float32)
predictor = Predictor(
    windowed, description.model_copy(update={"tiling": tiling}), Biomass.from_record(description.coefficients)
)
scene = landgauge.open_scene(sys.argv[2])
source = OneBatchAtATime(predictor, scene)
Mapper(scene, select_variables(scene, None, [], source)[0], source).write(Path(sys.argv[3]))
