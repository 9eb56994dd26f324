f_score:
  _target_: sotlab.measures.long_term.FScore
