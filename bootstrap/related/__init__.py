"""Related tables: how they are read, which keys tie them to the events, and which features are worth keeping."""
