"""Run a sweep under the real `wandb agent`, against a mock of W&B's server on loopback that prunes every trial.

An agent gives up after five failures, so it must get through six. Each trial must keep its id and its config.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests import runs  # noqa: E402

DECAYS = {f"trial{number}": number / 10 for number in range(1, 7)}


class Server(BaseHTTPRequestHandler):
    command_of_trials: list[str]
    waiting = list(DECAYS)  # noqa: RUF012
    configs: dict[str, dict] = defaultdict(dict)  # noqa: RUF012
    streams: dict[str, list[dict]] = defaultdict(list)  # noqa: RUF012

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        if self.path.endswith("/file_stream"):
            self.streams[self.path.split("/")[-2]].append(request)
            reply = {}
        else:
            reply = {"data": self.answer(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def answer(self, query: str, variables: dict) -> dict:
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            return {"agentHeartbeat": {"commands": json.dumps(self.commands(json.loads(variables["runState"])))}}
        if "SweepWithRuns" in query:
            config = json.dumps({"command": self.command_of_trials})
            return {"project": {"sweep": {"config": config, "runs": {"edges": []}}}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.configs[name] |= json.loads(variables.get("config") or "{}")
            project = {"id": "1", "name": "tuning", "entity": {"id": "1", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        viewer = {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer} if "viewer" in query else {}

    def commands(self, running: dict) -> list[dict]:
        if running:
            return [{"type": "stop", "run_id": name} for name in running if "grad_norm" in str(self.streams[name])]
        if not self.waiting:
            return [{"type": "exit"}]
        name = self.waiting.pop(0)
        return [{"type": "run", "run_id": name, "program": "", "args": {"weight_decay": {"value": DECAYS[name]}}}]

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*map(str, runs.tiny_run(Path(scratch))), "--max-steps", "100000", "--wandb-project", "tuning"]
        Server.command_of_trials = [sys.executable, "-m", "sftlib", "train", *flags, "${args}"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        environment |= {"HOME": scratch, "WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false"}
        environment["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        agent = [sys.executable, "-m", "wandb", "agent", "team/tuning/sweep"]
        subprocess.run(agent, cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL, timeout=900)
    assert Server.configs.keys() == DECAYS.keys(), f"the agent ran only {list(Server.configs)}"
    for name, config in Server.configs.items():
        assert (config["weight_decay"]["value"], config["global_batch_size"]["value"]) == (DECAYS[name], 5), config
        assert [sent["exitcode"] for sent in Server.streams[name] if sent.get("complete")] == [143]
    print(f"The agent outlived {len(DECAYS)} pruned trials, and each kept its run and its config.")


if __name__ == "__main__":
    main()
