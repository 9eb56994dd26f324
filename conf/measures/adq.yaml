adq:
  _target_: sotlab.measures.long_term.AbsenceDetectionQuality
