"""The provider that needs no namespace and no other program."""

from typing import NoReturn

from pysb_providers.floor import Floor
from pysb_providers.provider import Program, Provider


class LandlockProvider(Provider):
    name = "landlock"

    def launch(self, floor: Floor, program: Program) -> NoReturn:
        from pysb_providers.enter import enter

        enter(floor, program)
