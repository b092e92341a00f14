"""Judges a model on a table: the backtest, the comparison with a replaced model, and the evaluation of choices."""
