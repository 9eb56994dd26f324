# batch_size is the number of sequences that advance together in each worker.
accelerator: cpu
devices: 1
precision: 32-true
batching: auto
batch_size: 8
