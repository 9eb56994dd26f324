eao:
  _target_: sotlab.measures.short_term.ExpectedOverlap
