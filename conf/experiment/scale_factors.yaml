# @package _global_
# The scale factor of Eq. 20, under each score function.
defaults:
  - override /dataset: otb
  - override /measures: [aor]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      score: lorentz,huber,tukey
      ranker.scale: 0.9102,1.1547,1.4826
