nre:
  _target_: sotlab.measures.long_term.NotReportedError
