"""Texts and lists: their tokens, the terms that those make, and the weights of the terms.

Only a model that has such columns imports this package.
"""
