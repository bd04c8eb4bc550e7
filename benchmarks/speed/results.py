"""The runs so far, in a file. Runs of one workload are compared only if they were set up alike."""

import json
import statistics
from collections import defaultdict


class Results:
    def __init__(self, path):
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.setups, self.runs, self.peak = saved.get("setups", {}), saved.get("runs", []), saved.get("peak", 0.0)

    def require_setup(self, workload, setup):
        before = self.setups.setdefault(workload, setup)
        for name in (name for name in setup if setup[name] != before.get(name)):
            raise SystemExit(
                f"error: the {workload} runs in {self.path} had {name} {before.get(name)}, not {setup[name]}; "
                "give another --results, or delete it"
            )

    def add(self, workload, heat):
        """`heat` has each contender's figures, the leader's first, and None for one that ran out of memory."""
        leader, of_leader = next(iter(heat.items()))
        beside = {"leader": leader, "leader_speed": of_leader["speed"]} if of_leader else {}
        for contender, figures in heat.items():
            self.runs.append({"workload": workload, "contender": contender, "figures": figures} | beside)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({"setups": self.setups, "runs": self.runs, "peak": self.peak}, indent=1))

    def is_due(self, workload, contender, rounds):
        own = [run["figures"] for run in self.runs if (run["workload"], run["contender"]) == (workload, contender)]
        return len(own) < rounds and None not in own

    def medians(self):
        """{workload: {contender: figures}}"""
        grouped = defaultdict(lambda: defaultdict(list))
        for run in (run for run in self.runs if run["figures"]):
            grouped[run["workload"]][run["contender"]].append(self._without_drift(run))
        return {
            workload: {
                name: {key: statistics.median(run[key] for run in found) for key in found[0]} | {"runs": len(found)}
                for name, found in contenders.items()
            }
            for workload, contenders in grouped.items()
        }

    def _without_drift(self, run):
        """The run's figures, had its heat's leader run at its median speed."""
        if "leader" not in run:
            return run["figures"]
        led = [own for own in self.runs if (own["workload"], own["contender"]) == (run["workload"], run["leader"])]
        factor = statistics.median(own["figures"]["speed"] for own in led if own["figures"]) / run["leader_speed"]
        return run["figures"] | {key: run["figures"][key] * factor for key in ("speed", "tokens_per_second")}
