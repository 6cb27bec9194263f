"""Training whose optimizer runs on the servers: ServerOptimizer, and ElasticJob on top of it.

The servers own the weights and the optimizer's state. A change that the program makes to its own copy reaches them or
is an error, and is never lost in silence.
"""
