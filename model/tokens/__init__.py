"""What the model learns of words and list items: the terms that they make, and a bounded table of their weights."""
