# @package _global_
defaults:
  - override /tracker: [gsdt]

dataset:
  _target_: sotlab.datasets.video.Video

video: true
