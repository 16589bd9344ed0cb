"""Several processes and several devices. See docs/distributed.md."""

from minigrad.distributed.group import Group, init
from minigrad.distributed.job import DistributedError, launched

__all__ = ["DistributedError", "Group", "init", "launched"]
