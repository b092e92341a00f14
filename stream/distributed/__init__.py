"""`deepgbm run --distributed`."""
