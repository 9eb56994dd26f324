failures:
  _target_: sotlab.measures.short_term.Failures
