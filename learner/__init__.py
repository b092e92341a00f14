"""The learner: a pipeline from rows to answers, and the stages that keep the model learning."""
