_target_: sotlab.ranking.rankers.tukey
