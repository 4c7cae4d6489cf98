"""Optimizers, learning-rate schedules and loss scaling, under PyTorch's names."""

from minidl.optim import lr_scheduler
from minidl.optim.adadelta import Adadelta
from minidl.optim.adam import Adam, AdamW
from minidl.optim.muon import Muon
from minidl.optim.optimizer import Optimizer
from minidl.optim.rmsprop import RMSprop
from minidl.optim.scaler import GradScaler
from minidl.optim.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "GradScaler", "Muon", "Optimizer", "RMSprop", "lr_scheduler"]
