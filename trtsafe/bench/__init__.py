"""`benchmark`, and its report."""
