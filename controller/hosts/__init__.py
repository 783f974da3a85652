"""Workers on other hosts: both sides of joining, and Ray as a way to start them."""
