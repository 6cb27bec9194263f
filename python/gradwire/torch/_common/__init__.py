"""What several of torch's adapters share: the job that init joins, collectives on tensors, codecs and backward hooks.

It imports none of the adapters. Whatever a training loop can reach is `untraced`, which keeps torch.compile out of it.
"""
