"""`paddock doctor`: measures a machine, and names what costs it speed."""
