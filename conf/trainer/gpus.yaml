# Every CUDA GPU, with a worker process for each.
accelerator: gpu
devices: auto
precision: 32-true
batching: auto
batch_size: 64
