ao:
  _target_: sotlab.measures.one_pass.CountedOverlap
