"""The execution model of an IPU, through PopTorch or emulated."""
