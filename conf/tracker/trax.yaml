# Any tracker of the VOT toolkit.
trax:
  _target_: sotlab.trackers.trax.TraX
  python: ${python}
