dre:
  _target_: sotlab.measures.long_term.DriftRateError
