"""Data loading, validation and batching."""
