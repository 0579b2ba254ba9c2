"""`verbatim doctor`: tries this machine on a random model."""
