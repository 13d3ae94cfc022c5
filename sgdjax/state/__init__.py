"""The state and result of a run, and their serialisation."""
