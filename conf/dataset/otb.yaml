# @package _global_
dataset:
  _target_: sotlab.datasets.otb.OTB
  root: ${data_root}/otb
  subset: otb100
  every: 1
