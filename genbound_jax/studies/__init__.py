"""A learner at several n and m, trained into one folder and measured there."""
