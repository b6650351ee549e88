"""From losses on tuples to means over tuples: the tuples, their tiles, and the pass over them."""
