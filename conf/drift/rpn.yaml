# @package _global_
defaults:
  - override /detector: foreground
  - override /corrector: foreground
  - override /proposals: siamese

drift:
  _target_: sotlab.drift.module.DriftModule
  detector: ${detector}
  corrector: ${corrector}
