"""The run's actors as the driver sees them. `startup` starts them, and `supervisor` handles their deaths."""
