# @package _global_
defaults:
  - override /detector: saliency
  - override /corrector: grabcut
  - override /proposals: detr  # used only with a corrector that takes proposals

drift:
  _target_: sotlab.drift.module.DriftModule
  detector: ${detector}
  corrector: ${corrector}
