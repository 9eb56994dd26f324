"""DaSiamRPN, SiamRPN++ and NanoTrack: three networks under one tracking loop."""
