"""Several learners on one model: each maps its partitions to contributions, and one of them also reduces those."""
