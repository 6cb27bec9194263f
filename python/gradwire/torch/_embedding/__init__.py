"""Embedding modules whose weights are tables on the servers, and their optimizer.

A forward pass pulls only the rows that it uses. Their gradients gather on the worker, and the optimizer's step pushes
them. An operation that would miss the rows in silence is an error.
"""
