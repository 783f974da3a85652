"""Learns how fast the engine is, and from that, how many tokens fit between two of a stream's."""

from paddock.proto import worker_pb2 as pb

# A step with no more tokens than this waits for memory; one with at least that many, for the cores.
_FEW_TOKENS, _MANY_TOKENS = 4, 16
_SMOOTHING = 0.3
# Whatever the target, a prompt gains this many tokens a step.
_LEAST_CHUNK = 16


class Pace:
    def __init__(self, target_gap: float) -> None:
        self.measured = pb.Pace()
        self._target_gap = target_gap

    def observe(self, tokens: int, seconds: float) -> None:
        pace = self.measured
        if not pace.token_seconds:
            pace.least_seconds = seconds * min(1, _FEW_TOKENS / tokens)
            pace.token_seconds = seconds / max(tokens, 2 * _FEW_TOKENS)
        elif tokens <= _FEW_TOKENS:
            pace.least_seconds += _SMOOTHING * (seconds - pace.least_seconds)
        elif tokens >= _MANY_TOKENS:
            pace.token_seconds += _SMOOTHING * (seconds / tokens - pace.token_seconds)
        pace.least_seconds = min(pace.least_seconds, seconds)

    def budget(self, streams: int) -> int | None:
        """The most tokens for a step in which so many sequences generate, if there is a limit."""
        pace = self.measured
        if not (streams and self._target_gap and pace.token_seconds):
            return None
        # A target that even one token misses would only slow prompts down.
        seconds = max(self._target_gap, 1.5 * pace.least_seconds)
        return max(int(seconds / pace.token_seconds), streams + max(_LEAST_CHUNK, streams // 2))
