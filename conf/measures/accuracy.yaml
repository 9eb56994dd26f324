accuracy:
  _target_: sotlab.measures.short_term.Accuracy
