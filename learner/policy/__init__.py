"""What goes with a prediction: a decision, and its reasons."""
