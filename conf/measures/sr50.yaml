sr50:
  _target_: sotlab.measures.one_pass.SuccessRate
