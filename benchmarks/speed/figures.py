"""From the runs' figures to tables and a chart."""

import torch
from contenders import RANKS
from workloads import TITLES, WORKLOADS

PEERS = ("Trainer", "TRL", "DPOTrainer")


def on_meta(model):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


def fastest(contenders, *libraries):
    names = [name for name in contenders if name.startswith(libraries)]
    return max(names, key=lambda name: contenders[name]["speed"], default=None)


def table(workload, contenders, peak, parameters):
    """The share of the peak counts the blocks' products for each token run: 6 a weight, or 4 if it is frozen."""
    peer = contenders.get(fastest(contenders, *PEERS))
    lines = [
        f"| {TITLES[workload]} | Runs | Examples a second | Against the fastest peer | Peak memory | Share of peak "
        "| To the end of step 1 | Outside the model and optimizer |",
        "|---" * 8 + "|",
    ]
    for name, row in sorted(contenders.items(), key=lambda item: -item[1]["speed"]):
        share = row["tokens_per_second"] * (4 if workload == "lora" else 6) * parameters / peak
        outside = f"{row['outside']:.1%}" if "outside" in row else ""
        ratio = f"{row['speed'] / peer['speed']:.2f}x" if peer and name not in RANKS else ""
        if name in RANKS[1:] and RANKS[0] in contenders:  # which ran beside it, and no peer did
            ratio = f"({row['speed'] / contenders[RANKS[0]]['speed']:.2f}x one thread)"
        lines.append(
            f"| {name} | {row['runs']} | {row['speed']:.3g} | {ratio} | "
            f"{row['memory'] / 1e9:.2f} GB | {share:.0%} | {row['start']:.0f} s | {outside} |"
        )
    return "\n".join(lines)


def chart(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = {workload: results[workload] for workload in WORKLOADS if workload in results}
    figure = Figure(figsize=(8, 0.5 + 1.05 * len(results)), layout="constrained")
    for axes, (workload, contenders) in zip(
        figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True
    ):
        shown = ["sftlib", "sftlib, flat", *(fastest(contenders, peer) for peer in PEERS)]
        speeds = {name: contenders[name]["speed"] for name in shown if name in contenders}
        colours = [
            "#1f6feb" if label == "sftlib" else "#9ec1f7" if "sftlib" in label else "#9aa0a6" for label in speeds
        ]
        axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.2f", padding=3, fontsize=8)
        axes.set_title(TITLES[workload], loc="left", fontsize=9, fontweight="bold")
        axes.set(xticks=[], ylim=(len(speeds) - 0.5, -0.5), xlim=(0, 1.08 * max(speeds.values())))
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    figure.supxlabel("Examples a second" + "; each panel has its own scale" * (len(results) > 1), fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sftlib"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if str(path).endswith(".svg") else None)
