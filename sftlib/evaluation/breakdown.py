"""Where the scores of labels and of JSON replies come from: each label, each field, and the commonest confusions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sftlib.console import columns
from sftlib.evaluation.scores import Prediction, parsed

MOST_CONFUSIONS = 10
MOST_SHOWN = 10  # labels or fields, the weakest first


def breakdown(answers: Sequence[Prediction]) -> dict[str, Any]:
    """The keys `per_label`, `confusions` and `per_field` of `sftlib evaluate --json`, where they apply."""
    result: dict[str, Any] = {}
    if pairs := [(answer.references[0], answer.label) for answer in answers if answer.has_labels]:
        said, wanted = Counter(label for _, label in pairs if label), Counter(reference for reference, _ in pairs)
        right = Counter(reference for reference, label in pairs if label == reference)
        result |= {"per_label": _figures(right, said, wanted), "confusions": confusions(pairs)}

    right, said, wanted = Counter(), Counter(), Counter()
    for answer in answers:
        if reference := answer.json_reference:
            output = parsed(answer.output)
            fields = output.fields if output else Counter()
            for tally, own in ((right, fields & reference.fields), (said, fields), (wanted, reference.fields)):
                tally.update(path for path, _, _ in own.elements())
    if wanted:
        result["per_field"] = _figures(right, said, wanted)
    return result


def confusions(pairs: Iterable[tuple[str, str | None]]) -> list[dict[str, Any]]:
    """From each row's reference and likeliest label, the commonest mistakes."""
    wrong = Counter((reference, label) for reference, label in pairs if label not in (None, reference))
    return [
        {"reference": reference, "predicted": label, "count": count}
        for (reference, label), count in wrong.most_common(MOST_CONFUSIONS)
    ]


def _figures(right: Counter[str], said: Counter[str], wanted: Counter[str]) -> dict[str, dict[str, float]]:
    return {
        name: {
            "precision": 100 * right[name] / max(1, said[name]),
            "recall": 100 * right[name] / max(1, wanted[name]),
            "f1": 200 * right[name] / (said[name] + wanted[name]),
            "count": wanted[name],
        }
        for name in sorted(said | wanted)
    }


def as_tables(found: dict[str, Any]) -> list[str]:
    """A breakdown for the terminal."""
    tables = []
    for key, noun in (("per_label", "Label"), ("per_field", "Field")):
        wanted = [(name, own) for name, own in found.get(key, {}).items() if own["count"]]
        weakest = sorted(wanted, key=lambda item: item[1]["f1"])[:MOST_SHOWN]
        heading = noun if len(weakest) == len(wanted) else f"{noun} (the weakest {len(weakest)} of {len(wanted):,})"
        rows = [[heading, "Precision", "Recall", "F1", "Count"]]
        for name, own in weakest:
            rows.append([name, *(f"{own[part]:.1f}" for part in ("precision", "recall", "f1")), f"{own['count']:,}"])
        tables += [columns(rows)] if weakest else []
    if mistakes := found.get("confusions"):
        rows = [[own["reference"], own["predicted"], f"{own['count']:,}"] for own in mistakes]
        tables.append(columns([["Reference", "Taken for", "Count"], *rows]))
    return tables
