# @package _global_
# The sensitivity of the thesis's drift detector.
defaults:
  - override /drift: rpn
  - override /dataset: otb
  - override /tracker: [csrt]
  - override /protocol: ope
  - override /measures: [aor, fr]

published: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector.objectness_threshold: 0.2,0.3,0.4
