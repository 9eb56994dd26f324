# @package _global_
# GSDT with the paper's choice restored, one departure at a time and then all at once.
defaults:
  - override /dataset: otb
  - override /tracker: [gsdt]
  - override /protocol: ope
  - override /measures: [aor, fr, cle]

published: false

tracker:
  gsdt_one_round: {_target_: &gsdt sotlab.trackers.gsdt.tracker.GSDT, rounds: 1}
  gsdt_best_particle: {_target_: *gsdt, temperature: 0, size_rate: 1, aspect_step: 0}
  gsdt_grey: {_target_: *gsdt, colour_weight: 0}
  gsdt_equal_blocks: {_target_: *gsdt, edge_weight: 1}
  gsdt_narrow_kernel: {_target_: *gsdt, sigma: 7}
  gsdt_local_affinities: {_target_: *gsdt, object_affinity: 0, background_affinity: 0}
  gsdt_distance: {_target_: *gsdt, score: distance}
  gsdt_always_learning: {_target_: *gsdt, positive_interval: 1, hold_below: 0}
  gsdt_no_contrast: {_target_: *gsdt, contrast_weight: 0}
  gsdt_all_unlabelled: {_target_: *gsdt, unlabelled: 300}
  gsdt_as_printed:
    _target_: *gsdt
    rounds: 1
    temperature: 0
    size_rate: 1
    aspect_step: 0
    colour_weight: 0
    edge_weight: 1
    sigma: 7
    object_affinity: 0
    background_affinity: 0
    score: distance
    positive_interval: 1
    hold_below: 0
    negative_rule: lowest
    contrast_weight: 0
    unlabelled: 300
