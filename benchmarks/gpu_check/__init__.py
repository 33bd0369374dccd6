"""`make gpu-check`: exercises the GPU path on one GPU in under ten minutes, offline. `__main__.py` lists the steps."""
