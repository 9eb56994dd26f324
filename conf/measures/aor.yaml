aor:
  _target_: sotlab.measures.one_pass.AverageOverlap
