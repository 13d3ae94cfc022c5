"""Out-of-core data, which the host packs into fixed-shape windows of complete batches."""
