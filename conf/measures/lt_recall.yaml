lt_recall:
  _target_: sotlab.measures.long_term.LongTermRecall
