lt_precision:
  _target_: sotlab.measures.long_term.LongTermPrecision
