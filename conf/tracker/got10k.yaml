got10k:
  _target_: sotlab.worker.adapters.Got10kAdapter
  tracker:
    _target_: ???
  python: ${python}
