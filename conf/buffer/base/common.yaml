# @package buffer
her: ${tuned:buffer.her,false}  # hindsight experience replay
_target_: null  # your own replay buffer class
kwargs: {}  # for that class, or for HER
