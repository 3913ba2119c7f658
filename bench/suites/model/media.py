"""A spoken sentence and a picture, made on the spot."""

import io
import subprocess
import wave

import numpy as np
from PIL import Image, ImageDraw

from bench.case import Array

SAMPLE_RATE = 16000
SENTENCE = (
    "The ferry leaves at nine in the morning, and the crossing takes a little more than one hour. "
    "When you arrive, walk up the hill to the old church and ask for the key to the tower."
)


def speech() -> Array:
    """Raises FileNotFoundError without espeak-ng."""
    command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "140", SENTENCE]
    sound = subprocess.run(command, capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        scale = SAMPLE_RATE / file.getframerate()
    resampled: Array = scale * np.fft.irfft(np.fft.rfft(samples), int(len(samples) * scale))
    return resampled


def picture(colour: str = "red") -> Image.Image:
    """A disc of that colour beside a blue square, at the size of a small photograph."""
    image = Image.new("RGB", (800, 600), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((80, 160, 360, 440), fill=colour)
    draw.rectangle((460, 180, 700, 420), fill="blue")
    return image
