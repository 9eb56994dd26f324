# @package _global_
defaults:
  - override /detector: mask
  - override /corrector: mask
  - override /proposals: detr  # used only with a corrector that takes proposals

drift:
  _target_: sotlab.drift.module.DriftModule
  detector: ${detector}
  corrector: ${corrector}
