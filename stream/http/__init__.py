"""`deepgbm serve`."""
