"""Every pipeline of the table in docs/pipelines.md, against stock."""

from pathlib import Path

import pytest
import torch

import fastguide as fg
from fastguide.hosts.diffusers.identity import denoisers
from fastguide.hosts.diffusers.scheduler import SchedulerCall
from tests.reference import random_dial
from tests.rounding import assert_like_stock

pytest.importorskip("diffusers")
from fastguide.families import FAMILIES
from tests.pipelines import oracle, zoo
from tests.pipelines.test_plans import call, distance

WEIGHTS = [0.0, 3.0, -0.5, 0.0]  # the first step skips before any has shown how the passes are laid out
POOLED = {"Flux ControlNet": 8, "Flux Kontext": 8, "HiDream": 8, "HunyuanVideo": 8}
FUSED = set(zoo.FLOWS) - {"Sana", "Wan 2.1", "Wan 2.2", "Wan VACE"}


@pytest.mark.filterwarnings("error:fg.guide")
@pytest.mark.parametrize("name", zoo.ALL)
def test_a_schedule_equals_stock_and_skips_passes(name, monkeypatch):
    case = zoo.case(name)
    schedule, seen = zoo.by_step(case, WEIGHTS), zoo.count_samples(*denoisers(case.pipe))
    controlled = zoo.count_samples(case.pipe.controlnet) if "ControlNet" in name else None
    with monkeypatch.context() as patch, fg.guide(case.pipe, omega=schedule) as report:
        if name in FUSED:
            patch.setattr(SchedulerCall, "run", lambda _: pytest.fail("the stock step ran"))
        result = case()
    assert sum(seen) == report.rows == 6 * len(result)
    assert controlled is None or controlled == (seen if name == "SDXL ControlNet" else [2] * 4)
    assert_like_stock(result, lambda: zoo.stock_with(case, WEIGHTS))


@pytest.mark.filterwarnings("error:fg.guide")
@pytest.mark.parametrize("name", zoo.FLOWS)
def test_a_learned_schedule_equals_stock_at_its_weights(name):
    """The oracle's weights come from the stock loop's own tensors and the prompts, in float64 where they are sums."""
    case, schedule = zoo.case(name), random_dial(POOLED.get(name, 16), window=0.3, shift=3.0).cpu()
    with fg.guide(case.pipe, omega=schedule, record=True) as report:
        result = case()
    weights = torch.stack(oracle.learned_weights(case, schedule))
    assert 0 < report.rows - weights.numel() == (weights > 1e-5).sum() < weights.numel()
    torch.testing.assert_close(torch.stack(report.weights), weights, atol=2e-5, rtol=0)
    assert_like_stock(result, lambda: zoo.stock_with(case, report.weights))


@pytest.mark.filterwarnings("error:fg.guide")
@pytest.mark.parametrize("name", zoo.OTHERS)
def test_a_weight_for_each_prompt_equals_stock(name):
    case, weights = zoo.case(name), torch.tensor([0.0, 2.5])
    with fg.guide(case.pipe, omega=weights) as report:
        result = case()
    assert report.rows == 3 * zoo.STEPS
    assert_like_stock(result, lambda: zoo.stock_with(case, [weights] * zoo.STEPS))


@pytest.mark.parametrize("name", ["SD3", "Flux", "SDXL"])
def test_in_bfloat16(name):
    case = zoo.case(name)
    case.pipe.to(torch.bfloat16)
    case.options.update({key: value.bfloat16() for key, value in case.options.items() if torch.is_tensor(value)})
    weights = [0.0, 24.0, 16.0, 0.0]  # so that guidance stands well above the rounding
    with fg.guide(case.pipe, omega=zoo.by_step(case, weights)):
        result = case()
    assert_like_stock(result, lambda: zoo.stock_with(case, weights), torch.bfloat16)
    stock, unguided = (zoo.stock_with(case, each).float() for each in (weights, [0.0] * 4))
    effect = stock - unguided  # along it, rounding averages out
    assert float(((result - unguided) * effect).sum() / effect.square().sum()) == pytest.approx(1, abs=0.2)


@pytest.mark.filterwarnings("error::UserWarning:fastguide")
@pytest.mark.parametrize("name", zoo.ALL)
def test_a_plan_from_one_stock_call_beats_half_the_steps(name):
    case, steps = zoo.case(name), 24 if "image-to-image" in name else 12
    with fg.guide(case.pipe) as whole:
        fewer, first, stock = call(case, 1, steps // 2), call(case, 0, steps), call(case, 1, steps)
    with fg.guide(case.pipe, speed=2) as report:
        assert torch.equal(call(case, 0, steps), first)
        assert distance(call(case, 1, steps), stock) < distance(fewer, stock) / 1.2
    assert report.rows <= whole.rows / 2


def test_the_manuals_table_lists_what_is_tested():
    trained = {family.name: type(zoo.case(family.name).pipe.transformer) for family in FAMILIES.values()}

    def learned(name):
        if name in trained or name not in zoo.FLOWS:
            return "yes" if name in trained else "no"
        model = type(zoo.case(name).pipe.transformer)
        owners = (f"{other}'s" for other, kind in trained.items() if kind is model)
        return next(owners, "only from `fg.train`")

    rows = [f"| {name} | {learned(name)} | {'ours' if name in FUSED else "the scheduler's"} |" for name in zoo.ALL]
    table = "\n".join(["| Pipeline | Learned schedules | Sampler's step |", "|---|---|---|", *rows])
    assert f"\n{table}\n\n" in (Path(__file__).parents[2] / "docs/pipelines.md").read_text("utf-8"), table
