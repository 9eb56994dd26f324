# @package _global_
# OTB-100, VOT2018 and NfS-30 as one dataset. Needs tracker= or results=.
defaults:
  - override /dataset: combined
  - override /protocol: ope
  - override /measures: [aor, fr]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ranker: mad,lorentz
