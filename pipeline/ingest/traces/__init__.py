"""The reader of PyTorch profiler (Kineto) traces."""
