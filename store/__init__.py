"""A model directory: versions, where their files live, and who may write them."""
