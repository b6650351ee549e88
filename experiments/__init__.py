"""One module for each figure or table of the paper. Run them from the checkout with `python -m`."""
