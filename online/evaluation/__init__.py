"""Replays a table through the learner, beside its peers."""
