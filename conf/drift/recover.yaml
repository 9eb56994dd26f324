# @package _global_
defaults:
  - override /detector: identity
  - override /corrector: search
  - override /proposals: detr  # used only with corrector=rpn

drift:
  _target_: sotlab.drift.module.DriftModule
  detector: ${detector}
  corrector: ${corrector}
