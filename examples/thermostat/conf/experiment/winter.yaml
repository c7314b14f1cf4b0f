# @package _global_
env:
  kwargs: {draught: 0.15}
