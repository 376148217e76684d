"""The trainer's built-in callbacks. Each has one job, and receives its inputs instead of the trainer."""
