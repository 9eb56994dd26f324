sr75:
  _target_: sotlab.measures.one_pass.SuccessRate
  threshold: 0.75
