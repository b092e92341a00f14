"""What goes with a prediction: a decision, its reasons, and quantiles."""
