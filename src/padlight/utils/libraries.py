"""Whose code is not the user's: Python's own, and that of the libraries that padlight knows."""

import os
import sysconfig

LIBRARIES = {"padlight", "torch", "torch_geometric", "torchmetrics", "numpy", "poptorch"}
LIBRARIES |= {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_standard_file(path: str) -> bool:
    return path.startswith(_STANDARD) and "-packages" not in path
