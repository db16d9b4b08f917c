"""Evidence against a bar, paired comparisons and drift. Pure."""
