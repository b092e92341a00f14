"""What the mix weighs."""
