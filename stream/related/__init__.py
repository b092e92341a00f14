"""Related topics: they are read beside the events, and given to a session in step with them."""
