"""Models whose tokens see each other both ways. They embed texts, or score pairs of them."""
