"""The options of `fastguide calibrate` that become arguments of the pipeline's call, and its scheduler."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

_NAMED = {"steps": "num_inference_steps", "frames": "num_frames"} | {
    name: name for name in ("height", "width", "image", "negative_prompt")
}
_OPTIONS = [
    click.option("--negative-prompt", help="[default: the schedule's own, or else the pipeline's]"),
    click.option("--steps", type=click.IntRange(4), help="[default: the pipeline's]"),
    click.option("--height", type=click.IntRange(1, 8192), help="[default: --resolution]"),
    click.option("--width", type=click.IntRange(1, 8192), help="[default: --resolution]"),
    click.option("--frames", type=click.IntRange(1), help="Of a video.  [default: the pipeline's]"),
    click.option("--image", help="The file that a pipeline for editing or image-to-video starts from."),
    click.option(
        "--option",
        "assignments",
        multiple=True,
        metavar="NAME=VALUE",
        help="Any other argument of the call, as JSON or text. Images and videos are files. May be repeated.",
    ),
    click.option(
        "--scheduler",
        metavar="CLASS[,NAME=VALUE...]",
        help="Such as DPMSolverMultistepScheduler,use_karras_sigmas=true.  [default: the pipeline's]",
    ),
]


def call_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _assigned(assignments: Iterable[str]) -> dict[str, Any]:
    values = {}
    for name, equals, text in (assignment.partition("=") for assignment in assignments):
        if not (equals and name.strip().isidentifier()):
            raise ValueError(f"{name + equals + text!r} is not of the form NAME=VALUE")
        try:
            values[name.strip()] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            values[name.strip()] = text
    return values


def _opened(name: str, value: Any) -> Any:
    """The image or the video's frames, where an argument that takes them is given a file or a list of files."""
    from diffusers.utils import load_video

    from fastguide.data.images import Broken, try_rgb

    if isinstance(value, list):
        return [_opened(name, item) for item in value]
    if not (isinstance(value, str) and name.endswith(("image", "images", "video", "mask"))):
        return value
    if name.endswith(("video", "mask")):
        try:  # an absolute path, which is never taken for a URL
            return [frame.convert("RGB") for frame in load_video(str(Path(value).resolve(strict=True)))]
        except (ImportError, AttributeError) as error:
            raise ValueError(f"reading {value} needs more: pip install imageio imageio-ffmpeg") from error
    if isinstance(image := try_rgb(value, Path(value).read_bytes()), Broken):
        raise ValueError(f"{value}: {image.reason}")
    return image


def call_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: values[option] for option, name in _NAMED.items() if values[option] is not None}
    arguments |= _assigned(values["assignments"])
    if ours := {"prompt", "generator", "output_type"} & arguments.keys():
        raise ValueError(f"the command sets {', '.join(sorted(ours))} itself: see --prompts and --seed")
    return {name: _opened(name, value) for name, value in arguments.items()}


def scheduler_maker(notation: str | None) -> Any:
    """A function from the pipeline's scheduler to the one that `--scheduler` names, checked before any model loads."""
    import inspect

    import diffusers

    if notation is None:
        return lambda scheduler: scheduler
    name, *assignments = notation.split(",")
    kind = getattr(diffusers, name.strip().removesuffix("Scheduler") + "Scheduler", None)
    if kind is None:
        raise ValueError(f"diffusers has no scheduler {name!r}: give a class, such as EulerAncestralDiscreteScheduler")
    if unknown := (settings := _assigned(assignments)).keys() - inspect.signature(kind).parameters.keys():
        raise ValueError(f"{kind.__name__} has no setting {', '.join(sorted(unknown))}")
    return lambda scheduler: kind.from_config(scheduler.config, **settings)
