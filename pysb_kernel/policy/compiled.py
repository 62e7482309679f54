"""All that a broker is told of a profile: no variable, no secret and no language rule."""

import json
from functools import lru_cache
from typing import Any

from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected


@lru_cache(maxsize=8)
def compile_rules(profile: Profile, protected: Protected) -> dict[str, Any]:
    """`broker.rules.Rules` reads the result. Do not change it, since it is used again.

    The parts that can have thousands of rules are text, so that a switch of profile need not
    visit each rule, and the broker can tell that it has read them before.
    """
    limits = profile.limits.effective()
    files = {"rules": profile.files.to_json(), "protected": protected.to_json()}
    return {
        "name": profile.name,
        "file_policy": json.dumps({"name": profile.name, **files}),
        "net_rules": json.dumps([rule.to_json() for rule in profile.net]),
        "names_programs": profile.kept_to_programs is not None,
        "may_exec": profile.language.allows_process_exec(),
        "programs": profile.programs.to_json(),
        "devices": sorted(profile.devices),
        "limits": {"memory": limits.memory, "processes": limits.processes, "disk": limits.disk},
    }
