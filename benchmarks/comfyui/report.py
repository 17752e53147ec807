"""The table in docs/comfyui.md, from benchmarks/results/comfyui.json."""

import re

from benchmarks.comfyui.models import NOISY, SETTINGS
from benchmarks.comfyui.peers import PEERS
from benchmarks.report import ROOT

RESULTS, PAGE = ROOT / "benchmarks/results/comfyui.json", ROOT / "docs/comfyui.md"


def _line(model, sampler, row):
    ours, peers = row["Fastguide"], [row[peer] for peer in PEERS]
    cells = [f"{run['psnr']:.1f}" + f" ({run['passes']})" * (run["passes"] != ours["passes"]) for run in peers]
    lead = ours["psnr"] - max(run["psnr"] for run in peers[:2])
    first = [model, f"`{sampler}`" + ", noisy" * (sampler in NOISY), f"{ours['passes']} of {row['stock_passes']}"]
    errors = f"{ours['estimate']:.2g}%, {ours['error']:.2g}%"
    return [*first, f"**{ours['psnr']:.1f}**", *cells, f"{lead:+.1f}", errors]


def publish(results):
    head = ["Model", "Sampler", "Passes", "Fastguide", *PEERS, "Lead over the first two", "Our error: estimated, real"]
    lines = [head, ["---"] * len(head)]
    for model, setting in SETTINGS.items():
        measured = results.get(model, {})
        lines += [_line(model, sampler, row) for sampler in setting.samplers for row in measured.get(sampler, ())]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if PAGE.exists():
        PAGE.write_text(re.sub(r"(?m)^\| Model \| Sampler .*\n(\|.*\n)*", table, PAGE.read_text("utf-8")), "utf-8")
    print(table)
