"""A short film of one episode, as the animated GIF that TensorBoard's Images tab plays."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

_MOST_FRAMES, _LONGEST_SIDE = 200, 320
_SHORTEST_FRAME_MS, _LONGEST_FRAME_MS = 20, 100  # browsers slow down anything quicker


class Film:
    """It keeps evenly spaced frames, however long the episode turns out to be."""

    def __init__(self, frames_per_second: float) -> None:
        self._frames_per_second = frames_per_second
        self._frames: list[Image.Image] = []
        self._steps, self._stride = 0, 1

    def add_step(self, render: Callable[[], np.ndarray]) -> None:
        if self._steps % self._stride == 0:
            self._frames.append(frame := Image.fromarray(np.asarray(render(), np.uint8)))
            frame.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        self._steps += 1
        if len(self._frames) > _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def summary(self, tag: str) -> Summary:
        first, *rest = self._frames
        duration = np.clip(
            1000 * self._stride / self._frames_per_second, _SHORTEST_FRAME_MS, _LONGEST_FRAME_MS
        )
        first.save(
            gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=int(duration), loop=0
        )
        image = Summary.Image(
            height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue()
        )
        return Summary(value=[Summary.Value(tag=tag, image=image)])
