# @package _global_
# The default job. It needs no download.
defaults:
  - override /drift: rpn
  - override /proposals: edgeboxes
  - override /dataset: demo
  - override /tracker: [gsdt, kcf, mosse]

video: true
