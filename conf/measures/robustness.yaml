robustness:
  _target_: sotlab.measures.short_term.Robustness
