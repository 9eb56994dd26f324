cle:
  _target_: sotlab.measures.one_pass.CentreError
