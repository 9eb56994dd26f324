quality:
  _target_: sotlab.measures.long_term.Quality
