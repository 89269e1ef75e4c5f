"""The differences between the supported versions of NumPy."""

import numpy as np

HAS_QUICK_UFUNC_AT = np.lib.NumpyVersion(np.__version__) >= "1.25.0"
