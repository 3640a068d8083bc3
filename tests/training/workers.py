"""A stand-in for the function that the other processes of `--devices` run. They import this module to find it."""

import torch

from landgauge.training import distributed

_run_worker = distributed._run_worker


def without_bfloat16(*arguments):
    torch.cpu.get_capabilities = dict
    _run_worker(*arguments)
