# @package _global_
# All 16 levels, under each ranker and kind of noise. Per-frame noise needs tracker= or results=.
defaults:
  - override /dataset: otb
  - override /protocol: ope
  - override /measures: [aor]
  - override /noise: thesis

published: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ranker: mad,lorentz
      noise.scope: shared,independent,sequence
