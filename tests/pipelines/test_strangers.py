"""Loops that fastguide has never seen: each is guided exactly, or refused with a reason."""

import pytest
import torch

import fastguide as fg
from tests.reference import random_schedule
from tests.rounding import assert_like_stock

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402

PROMPT, NEGATIVE = torch.randn(2, 2, 3, 8, generator=torch.Generator().manual_seed(0))
WEIGHTS = {0.0: 0.0, 0.25: 3.0, 0.5: 0.0, 0.75: 1.5}


class Model(torch.nn.Module):
    def forward(self, x, t, encoder_hidden_states, table=None):
        return torch.tanh(x * encoder_hidden_states.mean(1) + t / 1000) + (0 if table is None else table[3])


def one_batch(model, x, t, first=NEGATIVE, second=PROMPT, **options):
    return model(torch.cat([x, x]), t, torch.cat([first, second]), **options).chunk(2)


def usual(g, u, c):
    return u + g * (c - u)


def pipeline(predict):
    """A community pipeline, whose guided prediction is `predict(model, x, t, scale)`."""

    class Stranger:
        def __init__(self):
            self.transformer, self.scheduler = Model(), d.FlowMatchEulerDiscreteScheduler()

        def __call__(self, guidance_scale=5.0):
            x = torch.randn(2, 8)
            self.scheduler.set_timesteps(sigmas=[1.0, 0.75, 0.5, 0.25])
            for t in self.scheduler.timesteps:
                x = self.scheduler.step(predict(self.transformer, x, t, guidance_scale), t, x).prev_sample
            return x

    return Stranger()


def reference(weights):
    torch.manual_seed(0)
    x = torch.randn(2, 8)
    for s, weight in zip(WEIGHTS, weights, strict=True):
        u, c = one_batch(Model(), x, 1000 * (1 - s))
        x = x - 0.25 * (c + weight * (c - u))
    return x


def run(pipe, omega):
    torch.manual_seed(0)
    with fg.guide(pipe, omega=omega, record=True) as report:
        return pipe(), report


def weighted_sum(m, x, t, g):
    u, c = one_batch(m, x, t)
    return g * c + (1 - g) * u


def counted_from_zero(m, x, t, g):
    c, u = m(x, t, PROMPT), m(x, t, NEGATIVE)
    return c + (c - u) * g


def sliced(m, x, t, g):
    both = m(torch.cat([x, x]), t, torch.cat([PROMPT, NEGATIVE])).float()
    return usual(g, both[2:], both[:2])


def added_in_place(m, x, t, g):
    u, c = one_batch(m, x, t)
    u += g * (c - u)
    return u


def all_in_place(m, x, t, g):
    u, c = one_batch(m, x, t)
    return c.sub_(u).mul_(g).add_(u)


def weighted_in_place(m, x, t, g):
    c, u = m(x, t, PROMPT), m(x, t, NEGATIVE)
    return u.mul_(1 - g).add_(c, alpha=g)


def scaled_through_the_batch(m, x, t, g):
    u, c = (both := m(torch.cat([x, x]), t, torch.cat([NEGATIVE, PROMPT]))).chunk(2)
    both.mul_(2)
    return usual(g, u, c).div_(2)


def with_alpha(m, x, t, g):
    u, c = one_batch(m, x, t)
    return torch.add(u, c - u, alpha=g)


def into_a_buffer(m, x, t, g):
    u, c = one_batch(m, x, t)
    return torch.add(u, g * (c - u), out=torch.empty_like(x))


LOOPS = {
    **{loop.__name__: loop for loop in (added_in_place, all_in_place, weighted_in_place, scaled_through_the_batch)},
    **{loop.__name__: loop for loop in (with_alpha, into_a_buffer)},
    "decaying scale": lambda m, x, t, g: usual(g * (float(t) / 1000) ** 2, *one_batch(m, x, t)),
    "usual": lambda m, x, t, g: usual(g, *one_batch(m, x, t)),
    "lerp": lambda m, x, t, g: torch.lerp(*one_batch(m, x, t), g),
    "weighted sum": weighted_sum,
    "counted from zero": counted_from_zero,
    "conditional half first": sliced,
    "unconditional call first": lambda m, x, t, g: usual(g, m(x, t, NEGATIVE), m(x, t, PROMPT)),
    "scaled afterwards": lambda m, x, t, g: 0.5 * usual(g, *(v / 0.5 for v in one_batch(m, x, t))),
    "affine": lambda m, x, t, g: (usual(g, *(x + 2 * v for v in one_batch(m, x, t))) - x) / 2,
}


@pytest.mark.parametrize("name", LOOPS)
def test_any_spelling_of_guidance_is_guided(name):
    result, report = run(pipeline(LOOPS[name]), WEIGHTS.get)
    assert report.rows == (16 if name == "unconditional call first" else 12)
    assert_like_stock(result, lambda: reference(WEIGHTS.values()))


@pytest.mark.parametrize("name", LOOPS)
def test_a_constant_holds_at_every_step_whether_or_not_it_is_recorded(name):
    result, pipe = run(pipeline(LOOPS[name]), 3.0)[0], pipeline(LOOPS[name])
    assert_like_stock(result, lambda: reference([3.0] * 4))
    torch.manual_seed(0)
    with fg.guide(pipe, omega=3.0):
        assert torch.equal(pipe(), result)


@pytest.mark.parametrize("omega", [None, 4.0, WEIGHTS.get], ids=["its own", "constant", "skipping"])
def test_arithmetic_in_place_after_the_line_is_the_pipelines_own(omega):
    def blend(weights):
        def predict(m, x, t, g):
            u, c = one_batch(m, x, t)
            guided = usual(1 + weights(1 - float(t) / 1000) if weights else g, u, c)
            return c.mul_(0.3).add_(guided, alpha=0.7)

        return pipeline(predict)

    def stock():
        torch.manual_seed(0)
        return blend(omega if callable(omega) else None)()

    assert_like_stock(run(blend(None), omega)[0], stock)


def test_a_call_that_starts_again_does_not_rewind_the_generator_for_others():
    others = []

    def predict(m, x, t, g):
        both = m(torch.cat([x, x]), t, torch.cat([PROMPT, NEGATIVE]))
        others.append(float(torch.randn(())))  # as another request would, while the model runs
        return usual(g, both[2:], both[:2])

    run(pipeline(predict), WEIGHTS.get)
    assert len(set(others)) == len(others) == 5


def test_a_learned_schedule_finds_the_prompt_and_the_sign():
    schedule = random_schedule(8).cpu()
    expected = run(pipeline(LOOPS["usual"]), schedule)[1].weights
    torch.testing.assert_close(run(pipeline(sliced), schedule)[1].weights, expected, atol=1e-3, rtol=0)

    class Backward(Model):
        def forward(self, x, t, encoder_hidden_states):
            return -super().forward(x, t, encoder_hidden_states)

    pipe = pipeline(lambda m, x, t, g: -usual(g, *one_batch(m, x, t)).clone())
    pipe.transformer = Backward()
    torch.testing.assert_close(run(pipe, schedule)[1].weights, expected, atol=1e-3, rtol=0)


def test_a_model_that_cannot_take_half_its_batch_runs_all_of_it():
    table = torch.zeros(4, 8)  # as long as the batch, but no batch
    with pytest.warns(UserWarning, match="could not run Model on a part"):
        result, report = run(pipeline(lambda m, x, t, g: usual(g, *one_batch(m, x, t, table=table))), WEIGHTS.get)
    assert report.rows == 16
    assert_like_stock(result, lambda: reference(WEIGHTS.values()))


def reuses_uncond(m, x, t, g):
    u, c = one_batch(m, x, t)
    return usual(g, u, c) - 0.1 * u


def projects(m, x, t, g):
    u, c = one_batch(m, x, t)
    return usual(g, u * (c * u).sum(1, keepdim=True), c)


def clips(m, x, t, g):
    u, c = one_batch(m, x, t)
    return u + g * (c - u).clamp(-1, 1)


def thirds(m, x, t, g):
    u, c, _ = m(torch.cat([x, x, x]), t, torch.cat([NEGATIVE, PROMPT, PROMPT])).chunk(3)
    return usual(g, u, c)


def midpoint(m, x, t, g):
    return usual(g, *one_batch(m, x - 0.1 * usual(g, *one_batch(m, x, t)), t))


@pytest.mark.parametrize("omega", [2.0, WEIGHTS.get], ids=["constant", "skipping"])
@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (reuses_uncond, "uses the unconditional pass for more"),
        (projects, "mixes its passes in mul"),
        (clips, "in another way"),
        (lambda m, x, t, g: usual(0.3, *one_batch(m, x, t)), "scale is below 1"),
        (thirds, "batch holds more"),
        (midpoint, "more than once"),
        (lambda m, x, t, g: m(x, t, PROMPT), "ran no unconditional pass"),
        (lambda m, x, t, g: one_batch(m, x, t)[0], "not a combination"),
        (lambda m, x, t, g: sum([m(x, t, c) for c in (PROMPT, NEGATIVE, PROMPT)]), "more than two passes"),
        (lambda m, x, t, g: m.forward(x, t, PROMPT), "without having called its denoiser"),
    ],
)
def test_other_loops_are_refused_by_name_and_reason(loop, reason, omega):
    with pytest.raises(TypeError, match=f"does not handle Stranger: .*{reason}"):
        run(pipeline(loop), omega)


def test_a_stock_pipeline_with_three_passes_is_refused_unless_it_keeps_its_own_guidance():
    case = zoo.case("SD 1.5")
    pipe = d.StableDiffusionPAGPipeline(**case.pipe.components, requires_safety_checker=False)
    case = zoo.Case(zoo.tiny.ready(pipe), case.options)
    with pytest.raises(TypeError, match="does not handle StableDiffusionPAGPipeline"), fg.guide(pipe, omega=2.0):
        case()
    with fg.guide(pipe):
        result = case()
    assert torch.equal(result, case())


def test_a_pipeline_that_hands_the_call_to_another_runs_as_stock_with_a_warning():
    class Combined:
        def __init__(self, inner):
            self.inner, self.transformer, self.scheduler = inner, inner.transformer, inner.scheduler

        def __call__(self):
            torch.manual_seed(0)
            return self.inner()

    pipe = Combined(pipeline(LOOPS["usual"]))
    with pytest.warns(UserWarning, match="runs as stock: it never called its own"), fg.guide(pipe, speed=2):
        result = pipe()
    assert torch.equal(result, pipe())


def test_a_subclass_that_hands_its_arguments_on():
    class Styled(d.FluxPipeline):
        def __call__(self, style, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    case = zoo.case("Flux")
    pipe, options = zoo.tiny.ready(Styled(**case.pipe.components)), dict(case.options, output_type="latent")
    with fg.guide(pipe, omega=2.0):
        result = pipe("ink", options.pop("prompt"), num_inference_steps=4, generator=torch.manual_seed(0), **options)
    assert_like_stock(result.images, lambda: case(true_cfg_scale=3.0))
