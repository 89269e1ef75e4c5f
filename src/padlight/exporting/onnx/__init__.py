"""Writes a program in those operators that onnxruntime computes as torch does."""
