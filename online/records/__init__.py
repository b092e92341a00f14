"""From a record's bytes to rows, and from predictions to bytes."""
