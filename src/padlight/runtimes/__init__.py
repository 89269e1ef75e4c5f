"""Where a traced step is replayed: the CPU, a CUDA graph or the IPU emulator."""
