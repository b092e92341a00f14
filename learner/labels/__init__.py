"""Late labels, and the events that wait for them."""
