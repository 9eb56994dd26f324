# @package _global_
# The thesis's Tables 25-27: each tracker before and after each drift module, in one pass.
defaults:
  - override /dataset: otb
  - override /tracker: [csrt, gsdt, nanotrack]
  - override /protocol: ope
  - override /measures: [aor, fr]

published: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      drift: rpn,grabcut,recover
