class PlacementError(Exception):
    """What was asked for cannot be placed. The message is one line, for the operator."""
