"""The schema, what a raw value means, and the arrays that rows become."""
