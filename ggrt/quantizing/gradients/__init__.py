"""How much each weight matters to a model's output, from one pass forward and one back.

A small change d of the weights costs a KL divergence of d·F·d / 2, where F is the Fisher information.
Rounding errors are unrelated to each other, so only F's diagonal counts. If the logits are given a random
gradient whose covariance is their own Fisher information, that diagonal is the mean square of the weights'
gradient. So one backward pass measures every weight at once.

Backends only run forward, so this is NumPy: each op of the graph, with its derivative.
"""
