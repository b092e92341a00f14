"""The step for each event that makes a label count for the very next prediction."""
