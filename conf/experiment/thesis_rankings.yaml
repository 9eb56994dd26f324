# @package _global_
# Chapters 2 and 3 as printed: both rankers, on AOR and FR in one pass.
defaults:
  - override /protocol: ope
  - override /measures: [aor, fr]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: otb,vot
      ranker: mad,lorentz
