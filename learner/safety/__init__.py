"""Stages that keep wrong labels and weights from spoiling the model."""
