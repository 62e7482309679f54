from tests.support.desk import desk, failing, lab, profiles

__all__ = ["desk", "failing", "lab", "profiles"]
