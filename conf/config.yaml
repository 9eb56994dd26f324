defaults:
  - sotlab_settings  # generated from the option classes
  - _self_
  - tracker: []
  - measures: []
  - protocol: null  # the dataset's default
  - ranker: lorentz
  - score: lorentz
  - detector: null
  - corrector: null
  - proposals: null
  - drift: none
  - noise: none
  - logger: none
  - trainer: cpu
  - dataset: demo
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  callbacks:
    summary:
      _target_: sotlab.cli.command.SweepCallback
  help:
    template: |
      Track, score and rank single-object trackers.

        python run.py                                        the synthetic demo
        python run.py -m ranker=lorentz,mad dataset=otb,vot  published trackers, as a sweep
        python run.py dataset=otb data_root=DIR 'tracker=[csrt,gsdt]' drift=recover tracker.gsdt.beta=0

      Choices
      ${sotlab_choices:}

      Settings, with their defaults
      ${sotlab_settings:}

      Add --cfg job to see every parameter of your choices, and --hydra-help for Hydra's own options.
