"""Writing a module as a file over plain tensors, which runs without padlight or PyG."""
