"""Many copies of a checkout's tracking loop, on the CPU, that share one copy of its network on a device.

`networks` intercepts the network's calls, and `client` sends them to `server`, which runs them in `batches`.
`check` decides beforehand whether that gives the same answers. All but `networks` import PyTorch.
"""
