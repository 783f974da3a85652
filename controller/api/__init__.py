"""The front ends. They translate, and leave every decision to `generation`."""
