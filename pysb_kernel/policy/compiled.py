"""All that a broker is told of a profile: no variable, no secret and no language rule."""

from typing import Any

from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected


def compile_rules(profile: Profile, protected: Protected) -> dict[str, Any]:
    """`broker.rules.Rules` reads the result."""
    limits = profile.limits.effective()
    return {
        "name": profile.name,
        "files": profile.files.to_json(),
        "protected": protected.to_json(),
        "net": [rule.to_json() for rule in profile.net],
        "names_programs": profile.kept_to_programs is not None,
        "may_exec": profile.language.allows_process_exec(),
        "programs": profile.programs.to_json(),
        "devices": sorted(profile.devices),
        "limits": {"memory": limits.memory, "processes": limits.processes, "disk": limits.disk},
    }
