"""One engine on its own cores. Imports nothing here: a worker pins itself before it imports."""
