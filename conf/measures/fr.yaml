fr:
  _target_: sotlab.measures.one_pass.FailureRate
