"""`model.generate`, as one CUDA graph a token.

`tracing` runs the model's own forward for one token, `fusing` turns that into a few kernels a
layer, `step` captures those, and `loop` replays them. `entry` decides which calls are served.
"""
