"""Reading files, and inferring the schema."""
