_target_: sotlab.ranking.rankers.lorentz
