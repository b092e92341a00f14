"""Refits of the teacher, the events that they are fitted on, and how much CPU they get."""
