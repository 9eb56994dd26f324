# @package _global_
# The ablations of the GSDT paper. Add dataset.every=2 for its test at a low frame rate.
defaults:
  - override /dataset: otb
  - override /tracker: [gsdt]
  - override /protocol: ope
  - override /measures: [aor, fr, cle]

published: false

tracker:
  gsdt_no_regulariser: {_target_: &gsdt sotlab.trackers.gsdt.tracker.GSDT, beta: 0}
  gsdt_linear: {_target_: *gsdt, kernel: linear}
  gsdt_zhang_graph: {_target_: *gsdt, graph: zhang}
  gsdt_printed_negatives: {_target_: *gsdt, negative_rule: lowest}
