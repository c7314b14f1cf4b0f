"""Rendering a policy's episodes, in a window or to a video file."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rlframe.config.schema import EnvSettings
from rlframe.config.targets import check_arguments, require_extra
from rlframe.envs.episode_pool import EpisodePool
from rlframe.envs.factory import creator_of, make_recipe
from rlframe.errors import UsageError
from rlframe.runs.store import writing_atomically

FORMATS = (".mp4", ".gif")
_ATARI_FRAMES_PER_SECOND = 15  # 60, less the frames that are skipped
_MAX_GIF_FRAMES = 3_000  # they are all held in memory


def prepare_rendering(to_file: bool) -> str:
    """Returns the render mode. Call this before importing MuJoCo, which then picks its backend."""
    require_extra("video", ["imageio", "imageio_ffmpeg", "pygame"], "Rendering")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        if not to_file:
            raise UsageError("--watch needs a display, and there is none. Use --video FILE.mp4.")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    return "rgb_array" if to_file else "human"


def check_renders(env: EnvSettings) -> None:
    """Refuses an env that takes no `render_mode`."""
    recipe = make_recipe(env, for_eval=True)
    try:
        check_arguments(creator_of(recipe.spec), [] if recipe.is_atari else ["render_mode"], "env.kwargs")
    except UsageError:
        raise UsageError(
            f"{env.id} cannot be shown. It needs a render_mode argument and a render() method."
        ) from None


def first_frame(pool: EpisodePool) -> Any:
    """The current frame of the env in the pool's first row."""
    if (frame := pool.env_method("render", indices=0)[0]) is None:
        raise UsageError(
            f"{pool.recipe.spec.id} renders nothing in the mode rgb_array, so no video can be recorded."
        )
    return frame


def frames_per_second(pool: EpisodePool) -> float:
    own: Any = pool.metadata.get("render_fps")
    return _ATARI_FRAMES_PER_SECOND if pool.recipe.is_atari else own or 30


@contextmanager
def recording_video(path: Path) -> Iterator[Callable[[EpisodePool], None]]:
    """Yields a function that adds a frame of the first env. The file appears only once it is complete."""
    import imageio.v2 as imageio

    suffix = path.suffix.lower()  # imageio chooses the format by it
    is_gif, frames = suffix == ".gif", 0
    writer: Any = None

    def add_frame(pool: EpisodePool) -> None:
        nonlocal writer, frames
        frame = first_frame(pool)
        if writer is None:
            fps = frames_per_second(pool)
            options: dict[str, Any] = (
                {"duration": max(20, 1000 / fps), "loop": 0}
                if is_gif
                else {"fps": fps, "macro_block_size": 2}
            )
            writer = stack.enter_context(imageio.get_writer(partial, **options))
        if is_gif and (frames := frames + 1) > _MAX_GIF_FRAMES:
            raise UsageError(f"A GIF holds up to {_MAX_GIF_FRAMES:,} frames. Use .mp4, or fewer --episodes.")
        writer.append_data(frame)

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(writing_atomically(path.absolute(), suffix))
            partial.touch()
        except OSError as error:
            raise UsageError(f"--video: cannot write to {path}: {error.strerror}.") from None
        yield add_frame
