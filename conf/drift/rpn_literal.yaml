# @package _global_
defaults:
  - override /detector: saliency_objectness
  - override /corrector: rpn
  - override /proposals: detr

drift:
  _target_: sotlab.drift.module.DriftModule
  detector: ${detector}
  corrector: ${corrector}
