"""Related features: what other tables and topics, such as clicks or customers, said of an event's keys before it."""
