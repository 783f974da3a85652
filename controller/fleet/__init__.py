"""A model's workers and their hosts, as the controller talks to them."""
