"""`fg.enable` and `fg.disable`, and what becomes of the guidance when a pipeline is copied."""

import copy
import pickle

import pytest
import torch

import fastguide as fg

d = pytest.importorskip("diffusers")
from tests.pipelines import test_guider, zoo  # noqa: E402

COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "from_pipe": lambda pipe: d.ChromaPipeline.from_pipe(pipe),
    "its own class's from_pipe": lambda pipe: type(pipe).from_pipe(pipe),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_guided_until_the_block_ends(how):
    case = zoo.case("Chroma")
    stock = case()
    with fg.guide(case.pipe, omega=12.0):
        expected, other = case(), case._replace(pipe=COPIES[how](case.pipe))
        assert torch.equal(other(), expected)
    assert not torch.equal(expected, stock)
    assert torch.equal(other(), stock)


@pytest.mark.parametrize("kind", ["StableDiffusion3Img2ImgPipeline", "AutoPipelineForImage2Image"])
def test_from_pipe_carries_the_guidance_into_another_class(kind):
    case = zoo.case("SD3")
    options = case.options | {"image": [zoo.tiny.picture(0, (32, 32))] * 2, "strength": 0.8}
    stock = zoo.Case(zoo.tiny.ready(getattr(d, kind).from_pipe(case.pipe)), options)(guidance_scale=13.0)
    with fg.guide(case.pipe, omega=12.0):
        result = zoo.Case(zoo.tiny.ready(getattr(d, kind).from_pipe(case.pipe)), options)()
    torch.testing.assert_close(result, stock, atol=1e-4, rtol=1e-4)


def test_a_copy_of_a_modular_pipeline_is_guided():
    pipe, _ = test_guider.modular("qwen")
    with fg.guide(pipe, omega=fg.Interval(3.0, 0.0, 0.01)) as report:
        assert torch.equal(test_guider.call(pipe), test_guider.call(copy.copy(pipe)))
    assert report.rows == 10


def test_pickling_says_why_not_and_works_afterwards():
    case = zoo.case("Chroma")
    with fg.guide(case.pipe, omega=12.0):
        other = copy.copy(case.pipe)
        with pytest.raises(TypeError, match="pickle it outside the block"):
            pickle.dumps(case.pipe)
    for pipe in (case.pipe, other):
        assert torch.equal(case._replace(pipe=pickle.loads(pickle.dumps(pipe)))(), case())


def test_enable_lasts_until_disable_and_a_block_takes_its_place():
    case = zoo.case("Chroma")
    kind, stock, expected = type(case.pipe), case(), {}
    for omega in (0.0, 12.0):
        with fg.guide(case.pipe, omega=omega):
            expected[omega] = case()
    fg.enable(case.pipe, omega=1.0)
    report, other = fg.enable(case.pipe, omega=12.0), case._replace(pipe=copy.copy(case.pipe))
    with fg.guide(case.pipe, omega=0.0):
        assert torch.equal(case(), expected[0.0])
    assert torch.equal(case(), expected[12.0])
    assert report.rows == 16
    for _ in range(2):
        fg.disable(case.pipe)
    assert type(case.pipe) is kind
    assert torch.equal(case(), stock)
    assert torch.equal(other(), expected[12.0])
