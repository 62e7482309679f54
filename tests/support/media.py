"""Small media files, for tests of what outputs show."""

import io
import wave

from PIL import Image


def _picture() -> bytes:
    Image.radial_gradient("L").resize((64, 64)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def _sound() -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 64)
    return file.getvalue()


PICTURE, SOUND = _picture(), _sound()
