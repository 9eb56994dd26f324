"""GSDT, the graph-embedding semi-supervised discriminative tracker of Gao, Xing, Hu and Zhang (2013)."""
