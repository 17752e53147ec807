"""Plans and their peers on a pretrained model: `python -m benchmarks.plans.pretrained`.

It takes about 100 minutes on one core. The pictures of stock and of the peers are kept, so a second run takes a fifth.
"""

import argparse
import json
import math
import warnings

import diffusers as d
import torch
from scipy import stats

import fastguide as fg
from benchmarks import report
from benchmarks.plans import cifar, cifar_peers
from benchmarks.plans.cifar import STEPS

RESULTS = report.RESULTS / "plans-pretrained.json"
PICTURES, SHOWN = 32, 8


def guided(sampler, **options):
    """A function from seeds to latents, as a user would set it up, and its report."""
    unet = cifar.pretrained().unet
    if sampler == "ER-SDE":
        sample = fg.guide_sampler(cifar.er_sde(), **options)
        return lambda seeds: cifar.run_k_sampler(sample, unet, seeds), sample.report
    pipe = cifar.Pipeline(unet, *cifar.SCHEDULERS[sampler])
    return pipe, fg.enable(pipe, **options)


def learned(sampler, pictures=1, *arguments):
    run, found = guided(sampler, speed=2)
    run(range(pictures), *arguments)
    return found.plan


def one_by_one(sampler, stock, *arguments, **options):
    """Each test picture from a call of its own: the pictures, and their figures."""
    (run, found), made, row = guided(sampler, **options), [], {"passes": [], "estimate": []}
    for seed in range(100, 100 + len(stock)):
        made.append(run([seed], *arguments).cpu())
        row["passes"].append(found.rows)
        row["estimate"].append(round(found.error, 5))
    made = torch.cat(made)
    errors = (made - stock).flatten(1).norm(dim=1) / stock.flatten(1).norm(dim=1)
    return made, row | {"error": _listed(errors, 5), "psnr": _listed(cifar.psnrs(made, stock))}


def _listed(values, digits=2):
    return [round(value, digits) for value in values.tolist()]


def plans(sampler):
    stock, rows = cifar.stock(sampler, PICTURES)[:, -1], []
    for pictures in (1, 16) if sampler == "DDIM" else (1,):
        plan = learned(sampler, pictures)
        for speed in (2, 3, 4) if sampler == "DDIM" else (2, 3):
            made, row = one_by_one(sampler, stock, plan=plan, speed=speed, max_error=math.inf)
            rows.append({"speed": speed, "learned from": pictures} | row)
            if (sampler, pictures, speed) == ("DDIM", 1, 3):
                fewer = cifar.Pipeline(cifar.pretrained().unet, d.DDIMScheduler, {})(
                    range(100, 100 + SHOWN), STEPS // 3
                )
                shown = {"stock, 28 passes": stock, "speed=3, 9 passes": made, "9 steps": fewer.cpu()}
                columns = {name: cifar.pixels(each[:SHOWN]) for name, each in shown.items()}
                _show(columns)
    return rows


def _show(rows):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.3), layout="constrained")
    for axes, (name, pictures) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(torch.nn.functional.pad(pictures, (1, 1), value=1)), 2).permute(1, 2, 0))
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(report.PAGES / "pretrained.png", dpi=100)


def peers(sampler):
    return [
        {"speed": speed, "peer": name, "setting": str(setting), "psnr": _listed(psnrs)}
        for speed in ((2, 3, 4) if sampler == "DDIM" else (2, 3))
        for name, (setting, psnrs) in cifar_peers.best(sampler, STEPS // speed, PICTURES).items()
    ]


def few_steps(sampler):
    """At the default `max_error`, on half of the pictures."""
    rows, pipe = [], cifar.Pipeline(cifar.pretrained().unet, *cifar.SCHEDULERS[sampler])
    for steps in (4, 6, 8):
        stock = cifar.kept((sampler, steps), PICTURES // 2, lambda seeds, steps=steps: pipe(seeds, steps))
        with warnings.catch_warnings(action="ignore"):  # that it runs more passes, which the figures show
            _, row = one_by_one(sampler, stock, steps, plan=learned(sampler, 1, steps), speed=3)
        rows.append({"steps": steps} | row)
    return rows


def _interval(values, sign=""):
    values = torch.as_tensor(values, dtype=torch.float64)
    return f"{values.mean():{sign}.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values.numpy()):.1f}"


def _honest(row):
    if max(row["error"]) < 1e-4:
        return "it is the stock call"
    ratios = torch.tensor(row["estimate"]) / torch.tensor(row["error"])
    return f"{int(((ratios >= 0.5) & (ratios <= 2)).sum())} of {len(ratios)}"


def _median(values):
    return f"{torch.tensor(values, dtype=torch.float64).quantile(0.5):.3g}"


def publish(results):
    rows = []
    for sampler, own in results["plans"].items():
        for row in own:
            rivals = [peer for peer in results["peers"][sampler] if peer["speed"] == row["speed"]]
            best = max(rivals, key=lambda peer: sum(peer["psnr"]))
            lead = _interval(torch.tensor(row["psnr"]) - torch.tensor(best["psnr"]), "+")
            passes = f"{max(row['passes'])} of {STEPS}"
            figures = _interval(row["psnr"]), f"{_interval(best['psnr'])} ({best['peer']})", f"**{lead}**"
            rows.append(
                [
                    sampler,
                    passes,
                    row["learned from"],
                    *figures,
                    *map(_median, (row["error"], row["estimate"])),
                    _honest(row),
                ]
            )
    estimates = ["median error", "median estimate", "estimate within 2x"]
    few = [
        [
            sampler,
            row["steps"],
            *map(_median, (row["passes"], row["psnr"])),
            f"{max(row['error']):.2f}",
            *map(_median, (row["error"], row["estimate"])),
            _honest(row),
        ]
        for sampler, own in results["few-steps"].items()
        for row in own
    ]
    lines = [
        f"# Results: plans on `{cifar.MODEL}`\n",
        "Written by `python -m benchmarks.plans.pretrained`. [The method](../plans.md#how-it-was-measured). Figures "
        f"are the mean PSNR to the stock picture in dB over {PICTURES} seeds, with 95% intervals, the lead's paired.\n",
        "![Stock pictures, the plan's, and those of fewer steps](pretrained.png)\n",
        *report.table(["sampler", "passes", "learned from", "plan", "best peer", "lead", *estimates], rows),
        f"\n## Few steps\n\nAt `speed=3` and the default `max_error`, over {PICTURES // 2} seeds.\n",
        *report.table(["sampler", "steps", "median passes", "median PSNR", "worst error", *estimates], few),
    ]
    (report.PAGES / "plans-pretrained.md").write_text("\n".join(lines) + "\n")


PARTS = {"plans": plans, "few-steps": few_steps, "peers": peers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samplers", nargs="*", default=cifar.SAMPLERS)
    parser.add_argument("--parts", nargs="*", default=list(PARTS), choices=PARTS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for sampler in arguments.samplers:
        for part in (name for name in arguments.parts if name != "few-steps" or sampler in ("DDIM", "LCM")):
            results.setdefault(part, {})[sampler] = rows = PARTS[part](sampler)
            print(part, sampler, [_interval(row["psnr"]) for row in rows], flush=True)
            RESULTS.write_text(json.dumps(results).replace("}, {", "},\n{") + "\n")
    if results.keys() == PARTS.keys():
        publish(results)
