"""What has changed in the events, and how well the model does."""
