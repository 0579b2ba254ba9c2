"""What a run reports: metrics, the console, Prometheus, trackers, and the guard against a dead signal."""
