"""The one way to write output: lock the destination, stage the files, check what they replace, then commit."""
