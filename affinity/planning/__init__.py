"""Lays workers and their teams out on a machine. Nothing here reads or changes one."""
