"""Read documents, and find the spans in them that matter most."""
