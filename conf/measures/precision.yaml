precision:
  _target_: sotlab.measures.one_pass.Precision
