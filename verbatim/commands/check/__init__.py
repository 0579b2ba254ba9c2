"""`verbatim check`: everything that can be known about a run before it starts. It writes nothing."""
