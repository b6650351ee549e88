"""What every floor uses: checking arrays, precision, scratch files, optional extras and records."""
