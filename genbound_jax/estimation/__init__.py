"""From masks and outputs to a report: tuples, their losses, counts over runs, and uncertainty."""
