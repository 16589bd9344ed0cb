"""Optimizers. They compute, and keep their state, in at least float32."""

from minigrad.nn.optim.adam import LAMB, Adam, AdamW
from minigrad.nn.optim.base import Optimizer, OptimizerGroup
from minigrad.nn.optim.muon import Muon
from minigrad.nn.optim.sgd import LARS, SGD

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup"]
