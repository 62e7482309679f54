"""Asks PySandboxes what profile files allow. It runs apart, since it keeps rules in globals.

It only calls decision functions: nothing is opened and no packet is sent.
"""

import json
import logging
import os
import sys
from pathlib import Path

from pysandboxes import guard_api, guard_files, guard_import, guard_socket
from pysandboxes.e import ConfigSyntaxError
from pysandboxes.py_sandbox import load_and_parse_config

EVAL_LISTS = {
    "syntax": "syntax",
    "call": "call",
    "attribute": "attribute",
    "import": "imports",
    "magic": "magic",
}
EVAL_SCALARS = (
    "timeout",
    "max_iterations",
    "max_call_depth",
    "max_depth",
    "max_nodes",
    "max_alloc",
    "namespace",
)


def opens(path, write):
    try:
        return guard_files._apply_dest_to_src_rules(path, write=write)[0] is not None
    except PermissionError:
        return False


def reaches(rules, host, port, protocol, direction):
    kind, way = guard_socket.Kind[protocol.upper()], guard_socket.Direction[direction]
    try:
        guard_socket._check_address_with_rules(rules, kind, (host, port), way, log=False)
    except ConnectionRefusedError:
        return False
    return True


def eval_set(rules, probes):
    opened = {
        key: [name for name in probes[f"eval-{key}"] if getattr(rules, field).allows(name)]
        for key, field in EVAL_LISTS.items()
    }
    return opened | {name: getattr(rules, name) for name in EVAL_SCALARS}


def verdicts(file, probes):
    try:
        rules = load_and_parse_config(Path(file), envs=probes["environ"])
    except (ConfigSyntaxError, ValueError, TypeError):  # It raises the last for `90-92,80`.
        return None
    guard_files._rules, guard_import._rules = rules.file_rules, rules.import_rules
    functions = guard_api.resolve(rules.api_rules)
    return {
        "read": [path for path in probes["paths"] if opens(path, write=False)],
        "write": [path for path in probes["paths"] if opens(path, write=True)],
        "net": [where for where in probes["net"] if reaches(rules.socket_rules, *where)],
        "env": dict(rules.envs),
        "import": [name for name in probes["modules"] if guard_import._is_import_allowed(name)],
        "api": sorted(name for name, allowed in functions.items() if allowed),
        "eval": {
            name or "default": eval_set(one, probes) for name, one in rules.eval_rules.items()
        },
    }


if __name__ == "__main__":
    logging.disable()
    request = json.load(sys.stdin)
    os.chdir(request["folder"])
    answers = [verdicts(file, request) for file in request["files"]]
    json.dump({"functions": sorted(guard_api.all_qualnames()), "verdicts": answers}, sys.stdout)
