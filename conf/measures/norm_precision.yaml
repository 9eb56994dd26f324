norm_precision:
  _target_: sotlab.measures.one_pass.NormalisedPrecision
