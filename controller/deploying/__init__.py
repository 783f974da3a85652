"""Which models a server has, and how their versions come and go."""
