"""On PYTHONPATH, this makes any GPU pass for a V100, and makes importing Triton fail."""

import os
import sys

from contracts.hardware import Device

sys.modules["triton"] = None
os.environ["XFORMERS_FORCE_DISABLE_TRITON"] = "1"
construct = Device.__init__


def as_volta(self, *args, **fields):
    construct(self, *args, **fields)
    object.__setattr__(self, "capability", (7, 0))


Device.__init__ = as_volta
