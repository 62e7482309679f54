"""The rule that a denial offers when a limit that the host enforces has been passed."""

from pysb_kernel.policy.profile import Profile


def limits_of(profile: Profile) -> dict[str, float]:
    """The limits that the profile sets, by key."""
    language, limits = profile.language.effective(), profile.limits
    values = {
        "eval-timeout": language.timeout,
        "eval-max-iterations": language.max_iterations,
        "max-memory": limits.memory,
        "max-processes": limits.processes,
        "max-output": limits.output,
        "max-disk": limits.disk,
    }
    return {key: value for key, value in values.items() if value is not None}


def raised_limit(profile: Profile, key: str) -> str | None:
    """Nobody knows how much the cell would have needed, so the offer is twice as much."""
    limit = limits_of(profile).get(key)
    return None if limit is None else doubled(key, limit)


def doubled(key: str, limit: float) -> str:
    if key == "eval-timeout":
        seconds = 2 * limit
        return f"{key}={seconds:.0f}s" if seconds % 1 == 0 else f"{key}={1000 * seconds:.0f}ms"
    amount = int(2 * limit)
    if key != "max-processes":
        for unit, size in _UNITS:
            if amount % size == 0:
                return f"{key}={amount // size}{unit}"
    return f"{key}={amount}"


_UNITS = (("GB", 10**9), ("GiB", 2**30), ("MB", 10**6), ("MiB", 2**20), ("KB", 1000))
