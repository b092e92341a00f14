"""The learner: the pipeline from rows to answers, and the stages that keep the model learning."""
