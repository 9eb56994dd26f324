_target_: sotlab.ranking.rankers.huber
