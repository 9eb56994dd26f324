# One CUDA GPU; devices=[2] selects a different one.
accelerator: gpu
devices: 1
precision: 32-true
batching: auto
batch_size: 64
