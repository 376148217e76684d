"""Records to canonical rows: column roles, labels and validation."""
