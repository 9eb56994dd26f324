# @package _global_
# The thesis's text says median absolute deviation, and its tables were made with the mean absolute deviation.
defaults:
  - override /dataset: otb
  - override /protocol: ope
  - override /measures: [aor, fr]

ranker:
  group_dispersion: ${.dispersion}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ranker: mad,lorentz
      ranker.dispersion: median,mean
